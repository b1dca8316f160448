import os

_base_ = "scenes.py"

data_root = os.path.join(os.environ.get("MMSEG_DIFF_DATA_ROOT", "data"), "vaihingen_buildings")
# Round figures for 8-bit imagery.
bands = dict(mean=[110, 110, 110], std=[55, 55, 55])
data = dict(type="VaihingenBuildingsDataset", data_root=data_root, bands=bands)
# mmengine lets only one base define `model`, so each config assigns this to it.
model_inputs = dict(bands=bands, decode_head=dict(num_classes=2), test_cfg=dict(mode="whole"))

test_pipeline = [
    dict(type="LoadImageFromFile", _scope_="mmseg_diff", bands=bands),
    dict(type="PackScene"),
]
train_dataloader = dict(dataset=dict(data, window_size=512))
val_dataloader = dict(dataset=dict(data, split="test"))
test_dataloader = dict(dataset=dict(data, pipeline=test_pipeline))
