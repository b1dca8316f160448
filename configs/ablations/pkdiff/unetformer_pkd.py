# Table 6: PKD on a network without diffusion.
_base_ = "../../baselines/unetformer/vaihingen.py"

model = dict(
    decode_head=dict(
        loss_decode=[
            dict(type="CrossEntropyLoss", avg_non_ignore=True),
            dict(type="ClassDiceLoss"),
            dict(type="PKDLoss", loss_weight=0.05),
        ]
    )
)
