_base_ = ["../../_base_/recipes/pidnet.py", "../../_base_/datasets/potsdam.py"]
model = _base_.model_inputs
