# Table 3: the CNN alone.
_base_ = "../../lulc_segnet/tarim.py"

model = dict(backbone=dict(ddpm=None, attention=False))
