model = dict(
    type="SceneSegmentor",
    backbone=dict(type="TimmEncoder", model_name="resnet18.a1_in1k", pretrained=True),
    decode_head=dict(
        type="UNetFormerHead",
        channels=64,
        loss_decode=[
            dict(type="CrossEntropyLoss", avg_non_ignore=True),
            dict(type="ClassDiceLoss"),
        ],
    ),
    test_cfg=dict(overlap=0.25, blend="taper"),
)
