"""Segmentors and their parts, registered in mmseg's ``MODELS``."""

import mmseg  # noqa: F401  (first, since it loads the rest of the plugin)

from mmseg_diff.models.backbones.lulc_encoder import LULCEncoder
from mmseg_diff.models.backbones.timm_encoder import TimmEncoder
from mmseg_diff.models.backbones.wnet_stem import WNetStem
from mmseg_diff.models.ddpm import DDPMPretrainer
from mmseg_diff.models.denoisers.base import Denoiser
from mmseg_diff.models.denoisers.light import LightDenoiser
from mmseg_diff.models.denoisers.wnetformer import WNetFormer
from mmseg_diff.models.heads.cascade import CascadeHead
from mmseg_diff.models.heads.recursive import RecursiveDenoisingHead
from mmseg_diff.models.heads.unetformer import UNetFormerHead
from mmseg_diff.models.losses.dice import ClassDiceLoss
from mmseg_diff.models.losses.focal import SoftmaxFocalLoss
from mmseg_diff.models.losses.pkd import GaussianMMDLoss, PKDLoss
from mmseg_diff.models.losses.sliced import SlicedMMDLoss, SlicedWassersteinLoss
from mmseg_diff.models.necks.cadef import CADEFNeck
from mmseg_diff.models.necks.cbla import CBLANeck
from mmseg_diff.models.necks.unetplusplus import UNetPlusPlusNeck
from mmseg_diff.models.segmentors.diffusion import DiffusionSegmentor
from mmseg_diff.models.segmentors.scene import SceneSegmentor
from mmseg_diff.models.segmentors.stock import StockSegmentor

__all__ = [
    "CADEFNeck",
    "CBLANeck",
    "CascadeHead",
    "ClassDiceLoss",
    "DDPMPretrainer",
    "Denoiser",
    "DiffusionSegmentor",
    "GaussianMMDLoss",
    "LULCEncoder",
    "LightDenoiser",
    "PKDLoss",
    "RecursiveDenoisingHead",
    "SceneSegmentor",
    "SlicedMMDLoss",
    "SlicedWassersteinLoss",
    "SoftmaxFocalLoss",
    "StockSegmentor",
    "TimmEncoder",
    "UNetFormerHead",
    "UNetPlusPlusNeck",
    "WNetFormer",
    "WNetStem",
]
