# DDRNet-23-slim, from scratch. For pretrained weights, set model.backbone.init_cfg as in mmseg.
model = __import__("mmseg_diff").stock_model(
    "ddrnet/ddrnet_23-slim_in1k-pre_2xb6-120k_cityscapes-1024x1024.py"
)
model["backbone"]["init_cfg"] = None
model["test_cfg"].update(span=3, overlap=0.125)
