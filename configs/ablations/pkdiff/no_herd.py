# Table 3: CADEF alone.
_base_ = "../../pkdiff/vaihingen.py"

model = dict(decode_head=dict(herd=None))
