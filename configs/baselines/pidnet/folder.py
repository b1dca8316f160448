_base_ = ["../../_base_/recipes/pidnet.py", "../../_base_/datasets/folder_mosaic.py"]
train_cfg = dict(max_iters=4000)
