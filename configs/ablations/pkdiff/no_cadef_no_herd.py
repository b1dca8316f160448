# Table 3: neither CADEF nor HERD.
_base_ = "../../pkdiff/vaihingen.py"

model = dict(backbone=dict(patches=()), neck=None, decode_head=dict(herd=None))
