_base_ = "rndiff.py"

model = dict(
    decode_head=dict(
        denoiser=dict(attention="cbla", branches=1),
        loss_decode=[
            dict(type="CrossEntropyLoss", avg_non_ignore=True, loss_weight=0.2),
            dict(type="ClassDiceLoss", loss_weight=0.8),
        ],
    )
)
