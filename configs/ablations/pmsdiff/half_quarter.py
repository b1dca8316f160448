# Table III: both branches.
_base_ = "../../pmsdiff/vaihingen_buildings.py"

model = dict(decode_head=dict(denoiser=dict(branches=2, attention="linear")))
