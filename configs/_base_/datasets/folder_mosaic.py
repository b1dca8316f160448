# For users' own data: short schedules, small batches, few labels, and a next survey that differs.
_base_ = "folder.py"

train_dataloader = dict(
    dataset=dict(
        mosaic=True,
        balance_classes=True,
        pipeline=[dict(type="RandomDihedral"), dict(type="SurveyJitter"), dict(type="PackScene")],
    )
)
