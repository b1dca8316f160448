model = __import__("mmseg_diff").stock_model("_base_/models/fcn_unet_s5-d16.py")
