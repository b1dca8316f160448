"""Stock backbones keep their pretrained stem for any bands, and missing weights are explained."""

import re
from urllib.error import URLError

import pytest
import timm
import torch
from mmengine.config import Config
from mmseg.registry import MODELS

from mmseg_diff.errors import InputError
from mmseg_diff.models.backbones import timm_encoder
from mmseg_diff.models.pretrained import list_weight_sources

pytestmark = [pytest.mark.usefixtures("mmseg_scope"), pytest.mark.filterwarnings("ignore")]

RESNET = dict(type="ResNet", depth=18, base_channels=8, stem_channels=8)
BACKBONES = {
    "resnet": RESNET,
    "mit": dict(type="MixVisionTransformer", embed_dims=8, num_layers=[1] * 4),
    "swin": dict(type="SwinTransformer", embed_dims=12, depths=(1, 1, 1, 1)),
    "mscan": dict(type="MSCAN", embed_dims=[8] * 4, depths=[1] * 4, norm_cfg=dict(type="BN")),
    "vit": dict(type="VisionTransformer", img_size=32, embed_dims=12, num_layers=1),
    "mobilenet_v3": dict(type="MobileNetV3"),
    "mmpretrain": dict(type="mmpretrain.ConvNeXt", arch=dict(depths=[1] * 4, channels=[8] * 4)),
}


def make_model_config(backbone, optical_count=3, height="above_ground", **options):
    return dict(
        type="SceneSegmentor",
        bands=dict(mean=[0] * optical_count, std=[1] * optical_count, height=height),
        backbone=backbone,
        decode_head=dict(type="FCNHead", in_channels=8, channels=8, num_classes=3),
        **options,
    )


def initialise_backbone(*arguments, **options):
    model = MODELS.build(Config(dict(model=make_model_config(*arguments, **options))).model)
    model.init_weights()
    return model.backbone


def get_stem_kernel(backbone):
    return next(m for m in backbone.modules() if isinstance(m, torch.nn.Conv2d)).weight.detach()


def save_backbone(path, config, prefix=""):
    backbone = MODELS.build(config)
    torch.save({"state_dict": backbone.state_dict(prefix=prefix)}, path)
    return get_stem_kernel(backbone)


def assert_stem_has_zero_height_channel(backbone, expected):
    actual = get_stem_kernel(backbone)
    torch.testing.assert_close(actual[:, :-1], expected)
    assert not actual[:, -1].any()


@pytest.mark.parametrize("name", BACKBONES)
def test_init_cfg_keeps_rgb_kernel_and_zeroes_height(tmp_path, name):
    expected = save_backbone(tmp_path / "rgb.pth", BACKBONES[name])
    init_cfg = dict(type="Pretrained", checkpoint=str(tmp_path / "rgb.pth"))
    assert_stem_has_zero_height_channel(
        initialise_backbone(dict(BACKBONES[name], init_cfg=init_cfg)), expected
    )


def test_inner_backbone_with_prefix_is_widened(tmp_path):
    expected = save_backbone(tmp_path / "rgb.pth", RESNET, "encoder.")
    init_cfg = dict(type="Pretrained", checkpoint=str(tmp_path / "rgb.pth"), prefix="encoder")
    inner = dict(RESNET, in_channels=3, init_cfg=init_cfg)
    backbone = initialise_backbone(dict(type="BiSeNetV1", backbone_cfg=inner))
    assert_stem_has_zero_height_channel(backbone.context_path.backbone, expected)


@pytest.mark.parametrize("height", [None, "above_ground"])
@pytest.mark.parametrize("optical_count", [1, 2, 4, 13])
def test_rgb_kernel_is_adapted_to_optical_bands(tmp_path, optical_count, height):
    rgb = save_backbone(path := tmp_path / "rgb.pth", RESNET)
    actual = get_stem_kernel(
        initialise_backbone(RESNET, optical_count, height, pretrained=str(path))
    )
    repeated = rgb[:, [band % 3 for band in range(optical_count)]] * 3 / optical_count
    expected = rgb.sum(1, keepdim=True) if optical_count == 1 else repeated
    torch.testing.assert_close(actual[:, :optical_count], expected)
    assert actual.shape[1] == optical_count + bool(height)
    assert not actual[:, optical_count:].any()


def test_multispectral_kernel_is_kept_or_refused(tmp_path):
    expected = save_backbone(path := tmp_path / "13.pth", dict(RESNET, in_channels=13))
    assert_stem_has_zero_height_channel(
        initialise_backbone(RESNET, 13, pretrained=str(path)), expected
    )
    with pytest.raises(InputError, match=r"13 input channels.*4 optical bands"):
        initialise_backbone(RESNET, 4, pretrained=str(path))


@pytest.mark.parametrize(
    "backbone",
    [
        dict(type="TIMMBackbone", model_name="resnet18"),
        dict(type="mmpretrain.TIMMBackbone", model_name="resnet18", pretrained=True),
        dict(type="ResNet", depth=18, init_cfg=dict(type="TimmWeights", model_name="resnet18")),
    ],
    ids=lambda backbone: backbone["type"],
)
def test_timm_weights_are_widened(monkeypatch, backbone):
    weights = timm.create_model("resnet18").state_dict()
    monkeypatch.setattr(timm_encoder, "_fetch_weights", lambda *_, **__: weights)
    assert_stem_has_zero_height_channel(initialise_backbone(backbone), weights["conv1.weight"])
    assert list_weight_sources(make_model_config(backbone)) == ["resnet18"]


@pytest.mark.parametrize(
    "backbone, options",
    [
        (RESNET, dict(pretrained="missing.pth")),
        (dict(RESNET, init_cfg=dict(type="Pretrained", checkpoint="missing.pth")), {}),
        (dict(type="BiSeNetV1", backbone_cfg=dict(RESNET, pretrained="missing.pth")), {}),
    ],
)
def test_missing_file_is_named_and_pretrained_false_skips_it(backbone, options):
    with pytest.raises(InputError, match=r"missing\.pth.*model\.backbone\.pretrained=False"):
        initialise_backbone(backbone, **options)
    backbone = dict(backbone, pretrained=False)
    assert list_weight_sources(make_model_config(backbone, **options)) == []
    assert get_stem_kernel(initialise_backbone(backbone, **options))[:, 3].any()


def test_pretrained_false_stops_timm_backbone_downloading(monkeypatch):
    monkeypatch.setattr(timm_encoder, "_fetch_weights", lambda *_, **__: pytest.fail("Downloaded."))
    backbone = dict(type="TIMMBackbone", model_name="resnet10t", pretrained=False)
    assert get_stem_kernel(initialise_backbone(backbone))[:, 3].any()


def test_failed_download_names_a_cache_path_that_is_then_used(tmp_path, monkeypatch):
    def fail_download(*arguments, **options):
        raise URLError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    with pytest.raises(InputError, match=r"Download https://\S+resnet18_v1c") as error:
        initialise_backbone(RESNET, pretrained="open-mmlab://resnet18_v1c")
    expected = save_backbone(re.search(r"copy it to (.+), or", str(error.value))[1], RESNET)
    assert_stem_has_zero_height_channel(
        initialise_backbone(RESNET, pretrained="open-mmlab://resnet18_v1c"), expected
    )


def test_checkpoint_without_matching_keys_is_refused(tmp_path):
    save_backbone(path := tmp_path / "other.pth", RESNET, "encoder.")
    with pytest.raises(InputError, match=r"No tensor in .*other\.pth fits ResNet"):
        initialise_backbone(RESNET, pretrained=str(path))
    init_cfg = dict(type="Pretrained", checkpoint=str(path), prefix="backbone")
    with pytest.raises(InputError, match=r"No key in .*other\.pth starts with"):
        initialise_backbone(dict(RESNET, init_cfg=init_cfg))


def test_backbone_path_overrides_segmentor_path(tmp_path):
    expected = save_backbone(path := tmp_path / "rgb.pth", RESNET)
    backbone = dict(RESNET, pretrained=str(path))
    assert_stem_has_zero_height_channel(
        initialise_backbone(backbone, pretrained="missing.pth"), expected
    )
