# Stage 2. Train tarim_ddpm.py first.
_base_ = [
    "../_base_/models/lulc_segnet.py",
    "../_base_/datasets/tarim.py",
    "../_base_/schedules/lulc_segnet.py",
    "../_base_/runtime.py",
]

model = dict(
    bands=_base_.bands,
    decode_head=dict(num_classes=6),
    backbone=dict(
        ddpm_weights="work_dirs/tarim_ddpm/model.pth",
        ddpm_config="configs/lulc_segnet/tarim_ddpm.py",
    ),
)
train_dataloader = dict(
    batch_size=16,
    dataset=dict(
        scale_range=(0.8, 1.2),
        pipeline=[dict(type="RandomFlip", prob=0.75), dict(type="PackScene")],
    ),
)
