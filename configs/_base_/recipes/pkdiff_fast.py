_base_ = ["../models/pkdiff_fast.py", "../schedules/fine_tune_light.py", "../runtime.py"]
