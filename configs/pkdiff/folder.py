_base_ = ["../_base_/recipes/pkdiff.py", "../_base_/datasets/folder.py"]
train_cfg = dict(max_iters=1000)
