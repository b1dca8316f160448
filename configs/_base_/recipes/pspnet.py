_base_ = ["../models/pspnet.py", "../schedules/fine_tune.py", "../runtime.py"]
