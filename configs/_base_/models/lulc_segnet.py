model = dict(
    type="SceneSegmentor",
    backbone=dict(
        type="LULCEncoder",
        cnn=dict(model_name="resnet34.a1_in1k", pretrained=False),
        attention=True,
        ddpm=dict(widths=(64, 128, 256, 512)),
        clusters=5,
        acm_attention=True,
        shallow_channels=128,
    ),
    decode_head=dict(
        type="DepthwiseSeparableASPPHead",
        in_channels=512,
        channels=256,
        dilations=(1, 6, 12, 18),
        c1_in_channels=128,
        c1_channels=96,
        norm_cfg=dict(type="BN"),
        loss_decode=[
            dict(type="SoftmaxFocalLoss", loss_weight=0.3),
            dict(type="ClassDiceLoss", squared=False, loss_weight=0.3),
            dict(type="CrossEntropyLoss", avg_non_ignore=True, loss_weight=0.4),
        ],
    ),
    test_cfg=dict(overlap=0.25, blend="taper", batch_size=2),
)
