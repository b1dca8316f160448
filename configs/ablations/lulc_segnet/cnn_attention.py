# Table 3: the CNN with SK attention.
_base_ = "../../lulc_segnet/tarim.py"

model = dict(backbone=dict(ddpm=None))
