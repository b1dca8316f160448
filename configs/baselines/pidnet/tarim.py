_base_ = ["../../_base_/recipes/pidnet.py", "../../_base_/datasets/tarim.py"]
model = _base_.model_inputs
