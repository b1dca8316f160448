# Table 4: MSE alone.
_base_ = "../../pkdiff/vaihingen.py"

model = dict(decode_head=dict(loss_decode=[]))
