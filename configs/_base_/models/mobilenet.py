# MobileNetV4-Small under SegFormer's head, with PKDiff-Fast's losses and windows.
model = dict(
    type="SceneSegmentor",
    backbone=dict(
        type="TimmEncoder", model_name="mobilenetv4_conv_small.e2400_r224_in1k", pretrained=True
    ),
    decode_head=dict(
        type="SegformerHead",
        in_index=[0, 1, 2, 3],
        channels=64,
        dropout_ratio=0.0,
        norm_cfg=dict(type="BN"),
        loss_decode=[
            dict(type="CrossEntropyLoss", avg_non_ignore=True),
            dict(type="ClassDiceLoss"),
        ],
    ),
    test_cfg=dict(span=3, overlap=0.125, blend="taper"),
)
