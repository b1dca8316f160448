# The base of the configs that `mmseg-diff init` writes.
_base_ = [
    "../../_base_/models/unetformer.py",
    "../../_base_/datasets/folder_mosaic.py",
    "../../_base_/schedules/fine_tune.py",
    "../../_base_/runtime.py",
]

train_cfg = dict(max_iters=4000)
