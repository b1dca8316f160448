_base_ = ["../../_base_/recipes/ddrnet.py", "../../_base_/datasets/potsdam.py"]
model = _base_.model_inputs
