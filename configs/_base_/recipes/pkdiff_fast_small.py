_base_ = ["../models/pkdiff_fast_small.py", "../schedules/fine_tune_light.py", "../runtime.py"]
