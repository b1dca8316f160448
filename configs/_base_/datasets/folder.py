# `mmseg-diff init` inherits a model's folder.py, and adds the data_root, bands and legend.
_base_ = "scenes.py"

train_dataloader = dict(dataset=dict(type="SceneFolderDataset"))
val_dataloader = dict(dataset=dict(type="SceneFolderDataset"))
test_dataloader = dict(dataset=dict(type="SceneFolderDataset"))
# It labels the unlabelled pixels and scenes, and does nothing if there are none.
teacher = dict(encoder="vit_small_patch14_dinov2.lvd142m")
