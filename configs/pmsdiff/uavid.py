_base_ = [
    "../_base_/models/pmsdiff.py",
    "../_base_/datasets/uavid.py",
    "../_base_/schedules/pmsdiff.py",
    "../_base_/runtime.py",
]

model = dict(bands=_base_.bands, decode_head=dict(num_classes=8))
train_dataloader = dict(batch_size=4)
train_cfg = dict(max_iters=200000)  # 200 frames of 40 windows an epoch
