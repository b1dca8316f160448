_base_ = ["../models/deeplabv3plus.py", "../schedules/fine_tune.py", "../runtime.py"]
