"""Every model of the zoo, and some variants, at a reduced size for tests."""

import torch
from helpers import RGB, SMALL_DDPM, SMALL_WNET
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from mmseg_diff import config_path
from mmseg_diff.zoo import MODEL_BASES

SMALL_MODEL_OPTIONS = {
    "pkdiff": SMALL_WNET,
    "rndiff": SMALL_WNET,
    "pmsdiff": SMALL_WNET,
    "lulc-segnet": {
        "model.backbone.ddpm": SMALL_DDPM,
        "model.backbone.cnn.model_name": "resnet10t",
    },
    "pkdiff-fast-large": {"model.backbone.depths": (1, 1, 1, 1)},
    "unet": {
        "model.backbone.base_channels": 8,
        "model.decode_head.in_channels": 8,
        "model.auxiliary_head.in_channels": 16,
    },
}
STOCK_RESNET = dict(_delete_=True, type="ResNet", depth=18, base_channels=8, stem_channels=8)
MMPRETRAIN_CONVNEXT = dict(
    _delete_=True,
    type="mmpretrain.ConvNeXt",
    arch=dict(depths=[1, 1, 1, 1], channels=[8, 16, 32, 64]),
    out_indices=[0, 1, 2, 3],
    gap_before_final_norm=False,
)
VARIANTS = {
    **{name: (name, {}) for name in MODEL_BASES},
    "linear order": (
        "rndiff",
        {"model.decode_head.order": "linear", "model.decode_head.num_steps": 4},
    ),
    "quarter branch": ("pmsdiff", {"model.decode_head.denoiser.branches": 2}),
    "no clustering": ("lulc-segnet", {"model.backbone.clusters": None}),
    "stock backbone": (
        "pkdiff-fast",
        {"model.backbone": STOCK_RESNET, "model.neck.in_channels": [8, 16, 32, 64]},
    ),
    "mmpretrain backbone": (
        "pkdiff-fast",
        {"model.backbone": MMPRETRAIN_CONVNEXT, "model.neck.in_channels": [8, 16, 32, 64]},
    ),
    "CBLA before a stock head": (
        "segformer",
        {"model.neck": dict(type="CBLANeck", in_channels=[32, 64, 160, 256])},
    ),
    "CADEF before a stock head": ("unetformer", {"model.neck": dict(type="CADEFNeck")}),
}


def make_model_config(name, class_count, with_height, options=()):
    cfg = Config.fromfile(config_path(MODEL_BASES[name]))
    bands = dict(RGB, height="above_ground" if with_height else None)
    cfg.merge_from_dict({"model.bands": bands, "model.decode_head.num_classes": class_count})
    cfg.merge_from_dict({**SMALL_MODEL_OPTIONS.get(name, {}), **dict(options)})
    return cfg.model


def build_model(config):
    torch.manual_seed(0)
    return revert_sync_batchnorm(MODELS.build(config))


def make_batch(model, size=(70, 90), ignore_all=False):
    labels = torch.randint(model.num_classes, (2, 1, *size))
    labels[:, :, : size[0] if ignore_all else 9] = 255
    samples = [SegDataSample(gt_sem_seg=PixelData(data=label)) for label in labels]
    return dict(inputs=list(200 * torch.rand(2, model.bands.channels, *size)), data_samples=samples)
