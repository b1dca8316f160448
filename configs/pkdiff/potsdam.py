_base_ = ["../_base_/recipes/pkdiff.py", "../_base_/datasets/potsdam.py"]
model = _base_.model_inputs
train_cfg = dict(max_iters=30000)  # 100 epochs of 9,600 crops, on 4 GPUs of 8
