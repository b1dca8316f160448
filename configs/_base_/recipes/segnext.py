_base_ = ["../models/segnext.py", "../schedules/from_scratch.py", "../runtime.py"]
