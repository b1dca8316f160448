# One cosine over 25 epochs of 11,232 tiles, in batches of 16.
_base_ = "cosine.py"

train_cfg = dict(max_iters=17550)
param_scheduler = dict(warmup=0.0)
optim_wrapper = dict(optimizer=dict(lr=3.5e-3))
