# A larger encoder takes smaller steps, for longer. Muon reaches all but its last stage.
_base_ = "fine_tune_light.py"

train_cfg = dict(max_iters=40000)
optim_wrapper = dict(
    optimizer=dict(weight_decay=0.05, largest=1 << 20),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.15))),
)
