_base_ = ["../models/unetformer.py", "../schedules/fine_tune.py", "../runtime.py"]
