# Table 2: the DDPM features as they are.
_base_ = "../../lulc_segnet/tarim.py"

model = dict(backbone=dict(clusters=None))
