# The base of the configs that `mmseg-diff init` writes.
_base_ = [
    "../../_base_/models/segformer.py",
    "../../_base_/datasets/folder_mosaic.py",
    "../../_base_/schedules/from_scratch.py",
    "../../_base_/runtime.py",
]

train_cfg = dict(max_iters=4000)
