# Table 3: ACM and the CNN, without its SK attention.
_base_ = "../../lulc_segnet/tarim.py"

model = dict(backbone=dict(attention=False))
