model = dict(
    type="SceneSegmentor",
    backbone=dict(
        type="TimmEncoder",
        model_name="resnet18.a1_in1k",
        pretrained=True,
        out_indices=(0, 1, 2, 3, 4),
    ),
    neck=dict(type="UNetPlusPlusNeck"),
    decode_head=dict(
        type="FCNHead",
        in_channels=16,
        channels=16,
        num_convs=0,
        concat_input=False,
        dropout_ratio=0.0,
        loss_decode=[
            dict(type="CrossEntropyLoss", avg_non_ignore=True),
            dict(type="ClassDiceLoss"),
        ],
    ),
    test_cfg=dict(overlap=0.25, blend="taper"),
)
