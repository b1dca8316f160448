# PIDNet-S, from scratch. For pretrained weights, set model.backbone.init_cfg as in mmseg.
model = __import__("mmseg_diff").stock_model("pidnet/pidnet-s_2xb6-120k_1024x1024-cityscapes.py")
model["backbone"]["init_cfg"] = None
model["test_cfg"].update(span=3, overlap=0.125)
