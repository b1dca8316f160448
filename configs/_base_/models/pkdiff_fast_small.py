_base_ = "pkdiff_fast.py"

model = dict(
    backbone=dict(model_name="convnext_atto.d2_in1k", half_size=True),
    neck=dict(out_channels=(24, 48, 64, 64), height_channels=(8, 16, 32)),
    decode_head=dict(denoiser=dict(channels=16), refiner=dict(channels=8)),
)
