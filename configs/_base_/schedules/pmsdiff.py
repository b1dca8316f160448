# 100 epochs, with a restart every 10. Each data set's config gives max_iters.
_base_ = "cosine.py"

param_scheduler = dict(warmup=0.0, cycles=10)
optim_wrapper = dict(optimizer=dict(lr=1e-5))
