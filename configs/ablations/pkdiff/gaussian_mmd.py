# Table 5: Gaussian MMD in place of PKD, at the same weight.
_base_ = "../../pkdiff/vaihingen.py"

model = dict(decode_head=dict(loss_decode=dict(type="GaussianMMDLoss")))
