_base_ = ["../../_base_/recipes/unetplusplus.py", "../../_base_/datasets/uavid.py"]
model = _base_.model_inputs
