# From scratch. For pretrained weights, set model.backbone.init_cfg as in mmseg.
model = __import__("mmseg_diff").stock_model("_base_/models/segformer_mit-b0.py")
