# Table 4: all three losses.
_base_ = "../../pkdiff/vaihingen.py"

model = dict(
    decode_head=dict(
        loss_decode=[
            dict(type="CrossEntropyLoss", avg_non_ignore=True),
            dict(type="PKDLoss", loss_weight=0.05),
        ]
    )
)
