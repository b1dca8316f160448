model = __import__("mmseg_diff").stock_model(
    "deeplabv3plus/deeplabv3plus_r18b-d8_4xb2-80k_cityscapes-512x1024.py",
    timm_weights="resnet18.a1_in1k",
)
