"""A segmentor for the models of mmseg's own configs, which assume their data set and crop size."""

import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, override
from unittest.mock import patch

import torch
import torch.nn.functional as F
from mmengine.logging import print_log
from mmengine.structures import PixelData
from mmseg.datasets.transforms import GenerateEdge
from mmseg.models import EncoderDecoder
from mmseg.models.backbones import BEiT, beit
from mmseg.models.decode_heads import DMHead, LRASPPHead, PIDHead
from mmseg.models.losses import OhemCrossEntropy
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from scipy.interpolate import RectBivariateSpline
from torch import Tensor, nn

from mmseg_diff.models.segmentors.scene import SceneSegmentor
from mmseg_diff.zoo import walk_dicts


class _ClampedAvgPool2d(nn.AvgPool2d):
    """Average pooling whose kernel shrinks to the input's size where that is smaller."""

    @override
    def forward(self, input: Tensor) -> Tensor:
        assert isinstance(self.kernel_size, int)
        kernel_size = [min(self.kernel_size, int(side)) for side in input.shape[2:]]
        return F.avg_pool2d(input, kernel_size, self.stride)


@MODELS.register_module()
class StockSegmentor(SceneSegmentor):
    """A ``SceneSegmentor`` that sets ``decode_head.num_classes`` in every nested head.

    It also supplies what single families need: PIDNet's edge labels, the fixed input size of BEiT
    and MAE, and a pooling kernel for LR-ASPP that fits windows below 392 px.
    """

    @override
    def _init_decode_head(self, decode_head: dict[str, Any]) -> None:
        super()._init_decode_head(_set_class_count(decode_head, decode_head["num_classes"]))
        for module in self.decode_head.modules():
            if isinstance(module, OhemCrossEntropy):
                module.register_forward_hook(_keep_differentiable)
        if isinstance(self.decode_head, LRASPPHead):
            pool = self.decode_head.image_pool[0]
            self.decode_head.image_pool[0] = _ClampedAvgPool2d(pool.kernel_size, pool.stride)
        if isinstance(self.decode_head, DMHead):
            for module in self.decode_head.dcm_modules:
                module.input_redu_conv.register_forward_hook(_make_contiguous)
                module.filter_gen_conv.register_forward_hook(_make_contiguous)

    @override
    def _init_auxiliary_head(self, auxiliary_head: Any) -> None:
        # SceneSegmentor would give the class count to STDC's boundary head too.
        heads = _set_class_count(auxiliary_head, self.num_classes)
        EncoderDecoder._init_auxiliary_head(self, heads)

    @override
    def init_weights(self) -> None:
        with patch.object(beit, "interpolate", SimpleNamespace(interp2d=_fit_bicubic_spline)):
            super().init_weights()

    @override
    def encode(self, normalised: Tensor) -> Sequence[Tensor]:
        # The relative position tables of BEiT and its subclass MAE fit only img_size.
        if isinstance(self.backbone, BEiT) and normalised.shape[2:] != self.backbone.img_size:
            normalised = F.interpolate(normalised, self.backbone.img_size, mode="bilinear")
        return super().encode(normalised)

    @override
    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        if isinstance(self.decode_head, PIDHead):
            generate_edges = GenerateEdge(edge_width=4)  # As in the pipelines of PIDNet's configs.
            for sample in data_samples:
                labels = sample.gt_sem_seg.data
                results = {"gt_seg_map": labels[0].byte().cpu().numpy()}
                edges = generate_edges({**results, "img_shape": labels.shape[1:]})["gt_edge_map"]
                sample.gt_edge_map = PixelData(data=torch.from_numpy(edges)[None].to(labels.device))
        return super().loss(inputs, data_samples)


def _fit_bicubic_spline(x: Any, y: Any, z: Any, kind: str) -> Callable[[Any, Any], Any]:
    """SciPy 1.14 removed ``interp2d``, with which BEiT resizes its pretrained position tables."""
    spline = RectBivariateSpline(y, x, z)
    return lambda new_x, new_y: spline(new_y, new_x)


def _keep_differentiable(module: nn.Module, inputs: Any, loss: Tensor) -> Tensor:
    """OHEM returns a constant for a batch without labels, and NaN for one without hard pixels."""
    return loss.nan_to_num() + 0 * inputs[0].mean()


def _make_contiguous(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """DMNet merges the batch and channel axes with ``view``, which channels-last cannot do."""
    return output.contiguous()


def _set_class_count(heads: Any, class_count: int) -> Any:
    """Return a copy of the config of one head, or of a list of heads, for ``class_count``."""
    heads = deepcopy(heads)
    for part in walk_dicts(heads):
        if part.get("type") == "IterativeDecodeHead":
            part.pop("num_classes")  # K-Net's outer head reads it from the inner heads.
        elif part.get("type") == "STDCHead":
            part["num_classes"] = 2  # It predicts boundaries, not classes.
        elif "num_classes" in part:
            part["num_classes"] = class_count
            if part.get("type") != "KernelUpdateHead":  # There, out_channels is a feature width.
                part.pop("out_channels", None)
        weights = part.get("class_weight")
        if isinstance(weights, list | tuple) and len(weights) != class_count:
            message = f"Ignoring class_weight: it has {len(weights)} values, not {class_count}."
            print_log(message, "current", logging.WARNING)
            del part["class_weight"]
    return heads
