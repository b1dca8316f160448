# Table 5: sliced Wasserstein in place of PKD, at the same weight.
_base_ = "../../pkdiff/vaihingen.py"

model = dict(decode_head=dict(loss_decode=dict(type="SlicedWassersteinLoss", projections=100)))
