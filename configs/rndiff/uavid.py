_base_ = [
    "../_base_/models/rndiff.py",
    "../_base_/datasets/uavid.py",
    "../_base_/schedules/pmsdiff.py",
    "../_base_/runtime.py",
]

model = _base_.model_inputs
train_dataloader = dict(batch_size=4)
train_cfg = dict(max_iters=200000)  # 200 frames of 40 windows an epoch
