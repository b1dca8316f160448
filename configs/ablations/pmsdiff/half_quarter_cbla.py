# Table III: both branches and CBLA.
_base_ = "../../pmsdiff/vaihingen_buildings.py"

model = dict(decode_head=dict(denoiser=dict(branches=2, attention="cbla")))
