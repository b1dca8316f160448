_base_ = "rndiff.py"

model = dict(
    backbone=dict(patches=(2, 4, 8), sees_height=True),
    neck=dict(
        type="CADEFNeck",
        out_channels=32,
        start_level=1,
        strides=(2, 4, 8),
        windows=(8, 8, 32),  # The coarse scale attends over the whole of a 256 px window.
        normalise=False,
    ),
    decode_head=dict(
        denoiser=dict(deep_fusion=True),
        num_steps=64,
        herd=dict(alpha=0.6, gamma=0.5, gates_mse=False),
        loss_decode=dict(type="PKDLoss", loss_weight=0.05),
    ),
    test_cfg=dict(overlap=0.75),
)
