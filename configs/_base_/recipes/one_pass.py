_base_ = ["../models/one_pass.py", "../schedules/fine_tune_light.py", "../runtime.py"]
