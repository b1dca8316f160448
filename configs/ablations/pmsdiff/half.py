# Table III: the half-size branch.
_base_ = "../../pmsdiff/vaihingen_buildings.py"

model = dict(decode_head=dict(denoiser=dict(branches=1, attention="linear")))
