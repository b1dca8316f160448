# Stage 1: a DDPM on unlabelled images. Its children add the data_root and bands.
_base_ = ["../_base_/schedules/cosine.py", "../_base_/runtime.py"]

model = dict(
    type="DDPMPretrainer",
    ddpm=dict(
        widths=(64, 128, 256, 512),
        num_steps=2000,
        beta_range=(1e-6, 1e-2),
        timesteps=(50, 100, 400),
    ),
)
train_dataloader = dict(
    batch_size=8,
    sampler=dict(type="CropSampler"),
    dataset=dict(
        type="UnlabelledDataset",
        window_size=256,
        pipeline=[dict(type="RandomDihedral"), dict(type="PackScene")],
    ),
)
train_cfg = dict(max_iters=20000)
optim_wrapper = dict(optimizer=dict(lr=2e-4))
custom_hooks = [
    # The momentum starts high and falls to this value, so that short runs are averaged too.
    dict(type="EMAHook", ema_type="MomentumAnnealingEMA", momentum=2e-4, gamma=10),
    dict(type="SampleGridHook", interval=5000),
]
