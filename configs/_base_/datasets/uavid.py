import os

_base_ = "scenes.py"

data_root = os.path.join(os.environ.get("MMSEG_DIFF_DATA_ROOT", "data"), "uavid")
# Round figures for 8-bit imagery. The frames are oblique, so they are only mirrored.
bands = dict(mean=[110, 110, 110], std=[55, 55, 55])
data = dict(type="UAVidDataset", data_root=data_root, bands=bands)
# mmengine lets only one base define `model`, so each config assigns this to it.
model_inputs = dict(bands=bands, decode_head=dict(num_classes=8))

test_pipeline = [
    dict(type="LoadImageFromFile", _scope_="mmseg_diff", bands=bands),
    dict(type="PackScene"),
]
train_dataloader = dict(
    dataset=dict(
        data,
        window_size=512,
        pipeline=[
            dict(type="OpticalJitter", saturation=0.3),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackScene"),
        ],
    )
)
val_dataloader = dict(dataset=data)
test_dataloader = dict(dataset=dict(data, split="val", pipeline=test_pipeline))
