# RNDiff as a baseline under PKDiff's recipe. The height is a fourth band.
_base_ = [
    "../_base_/models/rndiff.py",
    "../_base_/datasets/vaihingen.py",
    "../_base_/schedules/cosine.py",
    "../_base_/runtime.py",
]

model = dict(
    bands=_base_.bands, decode_head=dict(num_classes=6, num_steps=64), test_cfg=dict(overlap=0.75)
)
