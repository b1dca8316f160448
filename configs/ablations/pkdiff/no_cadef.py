# Table 3: HERD alone. The height is a fourth band.
_base_ = "../../pkdiff/vaihingen.py"

model = dict(backbone=dict(patches=()), neck=None)
