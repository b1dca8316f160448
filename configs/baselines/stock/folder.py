# The base of the configs that `mmseg-diff init` writes for one of mmseg's configs.
# Each adds the model, optim_wrapper and param_scheduler.
_base_ = ["../../_base_/datasets/folder_mosaic.py", "../../_base_/runtime.py"]

train_cfg = dict(type="IterBasedTrainLoop", max_iters=4000, val_interval=10**9)
