_base_ = ["../../_base_/recipes/unetformer.py", "../../_base_/datasets/vaihingen.py"]
model = _base_.model_inputs
