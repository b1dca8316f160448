_base_ = "pkdiff_fast.py"

model = dict(
    backbone=dict(model_name="convnext_tiny.fb_in22k_ft_in1k", drop_path_rate=0.1),
    neck=dict(out_channels=(64, 128, 128, 128), height_channels=(32, 64, 64), heads=4),
    decode_head=dict(denoiser=dict(channels=64), refiner=dict(channels=32)),
    test_cfg=dict(overlap=0.5),
)
