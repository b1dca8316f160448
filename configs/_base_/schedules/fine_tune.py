# For a pretrained encoder under a new decoder.
_base_ = "cosine.py"

train_cfg = dict(max_iters=20000)
optim_wrapper = dict(
    constructor="GroupedConstructor",
    optimizer=dict(type="MuonAdamW", lr=2e-3, betas=(0.9, 0.95)),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.3)), norm_decay_mult=0.0),
)
