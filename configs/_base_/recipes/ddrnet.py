_base_ = ["../models/ddrnet.py", "../schedules/from_scratch_light.py", "../runtime.py"]
