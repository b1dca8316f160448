_base_ = ["../models/unetplusplus.py", "../schedules/fine_tune.py", "../runtime.py"]
