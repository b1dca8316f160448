_base_ = ["../../_base_/recipes/unetformer.py", "../../_base_/datasets/uavid.py"]
model = _base_.model_inputs
