# The base of the configs that `mmseg-diff init` writes.
_base_ = [
    "../_base_/models/lulc_segnet.py",
    "../_base_/datasets/folder.py",
    "../_base_/schedules/lulc_segnet.py",
    "../_base_/runtime.py",
]

train_cfg = dict(max_iters=4000)
param_scheduler = dict(warmup=0.05)
