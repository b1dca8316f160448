# Validation runs once, at the end. The learning-rate schedule stretches with max_iters.
train_cfg = dict(type="IterBasedTrainLoop", max_iters=25000, val_interval=10**9)
param_scheduler = dict(type="WarmupCosineLR", by_epoch=False, warmup=0.05, cycles=1)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=3e-4, weight_decay=0.01, fused=True),
    clip_grad=dict(max_norm=1.0),
)
