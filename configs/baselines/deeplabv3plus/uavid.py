_base_ = ["../../_base_/recipes/deeplabv3plus.py", "../../_base_/datasets/uavid.py"]
model = _base_.model_inputs
