_base_ = [
    "../../_base_/models/pspnet.py",
    "../../_base_/datasets/vaihingen.py",
    "../../_base_/schedules/fine_tune.py",
    "../../_base_/runtime.py",
]

model = dict(bands=_base_.bands, decode_head=dict(num_classes=6))
