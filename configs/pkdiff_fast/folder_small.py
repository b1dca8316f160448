_base_ = ["../_base_/recipes/pkdiff_fast_small.py", "../_base_/datasets/folder_mosaic.py"]
train_cfg = dict(max_iters=4000)
