# PKDiff-Fast's control: the same network and losses, but no stage sees another's prediction.
_base_ = "pkdiff_fast.py"

model = dict(decode_head=dict(recursive=False, herd=None))
