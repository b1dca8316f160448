# Table III: the backbone alone.
_base_ = "../../pmsdiff/vaihingen_buildings.py"

model = dict(decode_head=dict(denoiser=dict(branches=0, attention="linear")))
