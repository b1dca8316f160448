_base_ = ["../_base_/recipes/pkdiff_fast_small.py", "../_base_/datasets/tarim.py"]
model = _base_.model_inputs
