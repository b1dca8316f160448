_base_ = [
    "../_base_/models/pmsdiff.py",
    "../_base_/datasets/vaihingen_buildings.py",
    "../_base_/schedules/pmsdiff.py",
    "../_base_/runtime.py",
]

model = _base_.model_inputs
train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        pipeline=[
            dict(type="OpticalJitter", saturation=0.3),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackScene"),
        ]
    ),
)
train_cfg = dict(max_iters=2500)  # 25 batches an epoch
