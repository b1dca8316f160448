model = dict(
    type="DiffusionSegmentor",
    backbone=dict(
        type="TimmEncoder", model_name="convnext_atto_shallow", pretrained=True, sees_height=True
    ),
    neck=dict(
        type="CADEFNeck", out_channels=(32, 64, 64, 64), strides=(4, 8, 16), windows=(1, 1, 8)
    ),
    decode_head=dict(
        type="RecursiveDenoisingHead",
        denoiser=dict(type="LightDenoiser", channels=32),
        num_steps=1,
        train_steps=1,
        strides=(16, 8, 4),
        herd=dict(alpha=0.6, gamma=0.5),
        refiner=dict(channels=16),
        update_each_stage=False,
        mse_weight=0.0,
        loss_decode=[
            dict(type="CrossEntropyLoss", avg_non_ignore=True),
            dict(type="ClassDiceLoss"),
        ],
    ),
    test_cfg=dict(span=3, overlap=0.125, blend="taper"),
)
