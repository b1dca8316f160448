# A block of timesteps on each scale in turn.
_base_ = "../../rndiff/vaihingen_buildings.py"

model = dict(decode_head=dict(order="linear"))
