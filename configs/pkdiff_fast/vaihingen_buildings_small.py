_base_ = ["../_base_/recipes/pkdiff_fast_small.py", "../_base_/datasets/vaihingen_buildings.py"]
model = _base_.model_inputs
train_cfg = dict(max_iters=4000)
