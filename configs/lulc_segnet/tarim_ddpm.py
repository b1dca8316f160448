# Stage 1 on any folder of unlabelled tiles. The paper used 20,000.
import os

_base_ = "folder_ddpm.py"

data_root = os.path.join(os.environ.get("MMSEG_DIFF_DATA_ROOT", "data"), "tarim")
bands = dict(mean=[110, 110, 110], std=[55, 55, 55])
model = dict(bands=bands)
train_dataloader = dict(dataset=dict(data_root=data_root, bands=bands))
train_cfg = dict(max_iters=100000)
