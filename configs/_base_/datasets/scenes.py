# What all data sets share. Each adds its type, data_root and bands.
train_dataloader = dict(
    batch_size=8,
    sampler=dict(type="CropSampler"),
    dataset=dict(
        split="train",
        window_size=256,
        pipeline=[dict(type="OpticalJitter"), dict(type="RandomDihedral"), dict(type="PackScene")],
    ),
)
val_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(split="val", pipeline=[dict(type="PackScene")]),
)
test_dataloader = dict(
    batch_size=1, sampler=dict(type="DefaultSampler", shuffle=False), dataset=dict(split="test")
)
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
val_evaluator = dict(type="SceneMetric")
test_evaluator = dict(type="SceneMetric")

tta_model = dict(type="SegTTAModel")
tta_pipeline = [
    dict(
        type="TestTimeAug",
        transforms=[
            [
                dict(type="RandomFlip", prob=0.0),
                dict(type="RandomFlip", prob=1.0, direction="horizontal"),
                dict(type="RandomFlip", prob=1.0, direction="vertical"),
            ],
            [dict(type="PackScene")],
        ],
    )
]
