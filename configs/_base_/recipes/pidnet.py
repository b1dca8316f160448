_base_ = ["../models/pidnet.py", "../schedules/from_scratch_light.py", "../runtime.py"]
