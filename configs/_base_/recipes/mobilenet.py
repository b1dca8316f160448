_base_ = ["../models/mobilenet.py", "../schedules/fine_tune_light.py", "../runtime.py"]
