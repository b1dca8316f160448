_base_ = ["../_base_/recipes/pkdiff.py", "../_base_/datasets/vaihingen.py"]
model = _base_.model_inputs
train_cfg = dict(max_iters=25000)  # 100 epochs of 8,000 crops, on 4 GPUs of 8
