_base_ = ["../models/pkdiff_fast_large.py", "../schedules/fine_tune_large.py", "../runtime.py"]
