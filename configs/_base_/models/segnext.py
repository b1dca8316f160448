# From scratch. For pretrained weights, set model.backbone.init_cfg as in mmseg.
model = __import__("mmseg_diff").stock_model(
    "segnext/segnext_mscan-t_1xb16-adamw-160k_ade20k-512x512.py"
)
model["backbone"]["init_cfg"] = None
