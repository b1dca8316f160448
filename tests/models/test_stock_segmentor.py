"""Small representatives of mmseg's families. benchmarks/stock_configs.py runs all of them."""

from copy import deepcopy

import pytest
import torch
from helpers import RGB
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import OptimWrapper
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from mmseg_diff import stock_model
from mmseg_diff.models.tuning.compilation import compile_for_training
from mmseg_diff.models.tuning.convolutions import tune_convolutions

pytestmark = [pytest.mark.usefixtures("mmseg_scope"), pytest.mark.filterwarnings("ignore")]

CLASS_COUNT = 3


def build_stock_model(name):
    config = Config(stock_model(name))
    config.merge_from_dict(
        {
            "bands": dict(RGB, height="above_ground"),
            "backbone.pretrained": False,
            "decode_head.num_classes": CLASS_COUNT,
        }
    )
    return revert_sync_batchnorm(MODELS.build(config.to_dict()))


@pytest.mark.parametrize(
    "name",
    [
        "ocrnet_hr18s_4xb2-40k_cityscapes-512x1024",  # A cascade.
        "pidnet-s_2xb6-120k_1024x1024-cityscapes",  # Class weights and edge labels.
        "stdc1_4xb12-80k_cityscapes-512x1024",  # An inner backbone and a boundary head.
        "mobilenet-v3-d8-s_lraspp_4xb4-320k_cityscapes-512x1024",  # A hard-coded RGB stem.
    ],
)
def test_family_trains_and_predicts_with_height(name):
    model = build_stock_model(name)
    labels = torch.randint(CLASS_COUNT, (2, 1, 8, 8)).repeat_interleave(8, 2).repeat(1, 1, 1, 8)
    labels[:, :, :5] = 255
    samples = [SegDataSample(gt_sem_seg=PixelData(data=label)) for label in labels]
    data = dict(inputs=list(200 * torch.rand(2, 4, 64, 64)), data_samples=samples)
    stem = next(m for m in model.modules() if isinstance(m, torch.nn.Conv2d))
    initial_kernel = stem.weight.detach().clone()
    losses = model.train_step(data, OptimWrapper(torch.optim.Adam(model.parameters())))
    assert losses["loss"].isfinite()
    assert not torch.equal(stem.weight[:, 3], initial_kernel[:, 3])
    model.window_size.fill_(64)
    compile_for_training(model, 0)
    (result,) = model.eval().predict([200 * torch.rand(4, 50, 70)])
    torch.testing.assert_close(result.seg_logits.data.exp().sum(0), torch.ones(50, 70))
    assert len(result.seg_logits.data) == CLASS_COUNT


def test_boundary_head_keeps_two_classes():
    heads = build_stock_model("stdc1_4xb12-80k_cityscapes-512x1024").auxiliary_head
    assert [head.num_classes for head in heads] == [CLASS_COUNT, CLASS_COUNT, 2]


@pytest.mark.parametrize("backbone_type", ["BEiT", "MAE"])
def test_position_tables_are_resized_and_any_window_runs(tmp_path, backbone_type):
    backbone = dict(type=backbone_type, embed_dims=12, num_layers=1, num_heads=2)
    weights = MODELS.build(dict(backbone, img_size=64)).state_dict()
    source = weights[key := "layers.0.attn.relative_position_bias_table"].normal_()
    torch.save(weights, path := tmp_path / "weights.pth")
    config = dict(
        type="StockSegmentor",
        bands=RGB,
        backbone=dict(backbone, img_size=96, pretrained=str(path)),
        decode_head=dict(type="FCNHead", in_channels=12, channels=8, num_classes=CLASS_COUNT),
    )
    model = MODELS.build(config)
    model.init_weights()
    # Offsets of up to one patch are nodes of the interpolation, so their biases are unchanged.
    actual = model.backbone.state_dict()[key][:-3].view(11, 11, 2)[4:7, 4:7]
    torch.testing.assert_close(actual, source[:-3].view(7, 7, 2)[2:5, 2:5])
    assert model.eval()(torch.rand(1, 3, 32, 64)).shape == (1, CLASS_COUNT, 32, 64)


def test_tuning_keeps_mobilenet_v3_adaptive_padding():
    """Its dilated depthwise convolutions are a subclass of Conv2d that pads the input."""
    plain = MODELS.build(dict(type="MobileNetV3"))
    tuned = deepcopy(plain)
    tune_convolutions(tuned)
    assert [type(module) for module in tuned.modules()] == [type(m) for m in plain.modules()]
    images = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(tuned(images), plain(images), atol=1e-3, rtol=1e-3)
