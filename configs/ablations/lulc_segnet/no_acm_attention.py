# Table 2: clustering without SK attention.
_base_ = "../../lulc_segnet/tarim.py"

model = dict(backbone=dict(acm_attention=False))
