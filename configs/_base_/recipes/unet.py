_base_ = ["../models/unet.py", "../schedules/from_scratch.py", "../runtime.py"]
