model = dict(
    type="DiffusionSegmentor",
    backbone=dict(type="WNetStem", channels=32),
    decode_head=dict(
        type="RecursiveDenoisingHead",
        denoiser=dict(type="WNetFormer", attention="linear", branches=0),
        num_steps=128,
        strides=(4, 2, 1),
        order="loop",
        update_each_stage=True,
        mse_weight=1.0,
    ),
    test_cfg=dict(overlap=0.25, blend="even"),
)
