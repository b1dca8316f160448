_base_ = ["../models/pkdiff.py", "../schedules/cosine.py", "../runtime.py"]
