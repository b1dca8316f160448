# The base of the configs that `mmseg-diff init` writes.
_base_ = [
    "../_base_/models/pkdiff_fast_large.py",
    "../_base_/datasets/folder_mosaic.py",
    "../_base_/schedules/fine_tune_large.py",
    "../_base_/runtime.py",
]

train_cfg = dict(max_iters=8000)
