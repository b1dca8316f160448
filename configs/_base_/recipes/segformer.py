_base_ = ["../models/segformer.py", "../schedules/from_scratch.py", "../runtime.py"]
