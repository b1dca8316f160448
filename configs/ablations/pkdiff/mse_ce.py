# Table 4: MSE and cross-entropy.
_base_ = "../../pkdiff/vaihingen.py"

model = dict(decode_head=dict(loss_decode=[dict(type="CrossEntropyLoss", avg_non_ignore=True)]))
