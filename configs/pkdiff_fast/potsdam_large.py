_base_ = [
    "../_base_/models/pkdiff_fast_large.py",
    "../_base_/datasets/potsdam.py",
    "../_base_/schedules/fine_tune_large.py",
    "../_base_/runtime.py",
]

model = dict(bands=_base_.bands, decode_head=dict(num_classes=6))
