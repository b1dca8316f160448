"""Our segmentors with a SegDataPreProcessor, compared with mmseg's own preprocessing."""

import copy

import pytest
import torch
from helpers import RGB
from mmengine.config import ConfigDict
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from mmseg_diff.errors import InputError
from mmseg_diff.models.segmentors import diffusion

pytestmark = pytest.mark.usefixtures("mmseg_scope")

STATISTICS = dict(mean=[120.0, 100.0, 80.0], std=[60.0, 50.0, 40.0])
PREPROCESSOR = dict(type="SegDataPreProcessor", **STATISTICS, bgr_to_rgb=True, size=(64, 96))
BACKBONE = dict(type="ResNet", depth=18, stem_channels=4, base_channels=4)
STOCK_HEAD = dict(type="FCNHead", in_channels=32, channels=4, num_classes=3)
RECURSIVE_HEAD = dict(
    type="RecursiveDenoisingHead",
    num_classes=3,
    in_channels=[4, 8, 16, 32],
    denoiser=dict(type="LightDenoiser", channels=8),
    num_steps=1,
)


def build_model(**options):
    config = dict(type="SceneSegmentor", backbone=BACKBONE, decode_head=STOCK_HEAD) | options
    return MODELS.build(ConfigDict(config))


def make_batch(shapes=((64, 70), (41, 96)), **metainfo):
    generator = torch.Generator().manual_seed(0)
    images = [torch.randint(256, (3, *shape), generator=generator).byte() for shape in shapes]
    samples = [
        SegDataSample(
            gt_sem_seg=PixelData(data=image[:1].long() % 3),
            metainfo=dict(ori_shape=image.shape[1:], img_shape=image.shape[1:], **metainfo),
        )
        for image in images
    ]
    return dict(inputs=images, data_samples=samples)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(bgr_to_rgb=False),
        dict(bgr_to_rgb=False, rgb_to_bgr=True),
        dict(mean=None, std=None),
        dict(size=(128, 128), pad_val=1.5, seg_pad_val=2),
        dict(size=None, size_divisor=128),
    ],
    ids=str,
)
def test_the_network_input_equals_that_of_mmseg(options):
    config = PREPROCESSOR | options
    expected = MODELS.build(config)(make_batch(), True)
    model = build_model(data_preprocessor=config)
    actual = model.data_preprocessor(make_batch(), True)
    torch.testing.assert_close(model.normalise(actual["inputs"]), expected["inputs"])
    for actual_sample, expected_sample in zip(
        actual["data_samples"], expected["data_samples"], strict=True
    ):
        assert torch.equal(actual_sample.gt_sem_seg.data, expected_sample.gt_sem_seg.data)


@pytest.mark.parametrize("options", [dict(bands=STATISTICS), dict(data_preprocessor=PREPROCESSOR)])
def test_only_stock_images_are_reversed_to_file_order(options):
    preprocessor = build_model(**options).data_preprocessor
    stock_batch, scene_batch = make_batch(), make_batch(nodata=None)
    image = stock_batch["inputs"][0]
    assert torch.equal(preprocessor(stock_batch)["inputs"][0], image.flip(0))
    assert torch.equal(preprocessor(scene_batch)["inputs"][0], image)


def test_the_window_size_is_that_of_the_largest_stock_training_batch():
    model = build_model(bands=RGB)
    for shapes in ([(40, 70), (48, 50)], [(32, 32)]):
        model.data_preprocessor(make_batch(shapes), True)
    model.eval().data_preprocessor(make_batch([(200, 200)]), True)  # As in benchmark.py.
    assert model.window_size.tolist() == [48, 70]


def test_whole_mode_gives_the_probabilities_of_encoder_decoder():
    options = dict(data_preprocessor=PREPROCESSOR, test_cfg=dict(mode="whole"))
    stock_model = build_model(type="EncoderDecoder", **copy.deepcopy(options)).eval()
    model = build_model(tuned=False, **options).eval()
    model.load_state_dict(stock_model.state_dict(), strict=False)
    with torch.no_grad():
        (actual,), (expected,) = (
            segmentor.test_step(make_batch([(128, 160)])) for segmentor in (model, stock_model)
        )
    torch.testing.assert_close(actual.seg_logits.data.exp(), expected.seg_logits.data.softmax(0))


@pytest.mark.parametrize(
    "bands, options, message",
    [
        (RGB, {}, r"model.bands has mean=\(110, 110, 110\).*mean=\(120.0, 100.0, 80.0\)"),
        (STATISTICS, dict(bgr_to_rgb=False), "because bgr_to_rgb is False"),
        (None, dict(std=None), "Set both or neither"),
        (None, dict(type="ImgDataPreprocessor"), "supports only SegDataPreProcessor"),
        (None, dict(batch_augments=[dict(type="Mixup")]), "data_preprocessor.batch_augments"),
        (None, dict(test_cfg=dict(size=(64, 64))), "data_preprocessor.test_cfg.size"),
    ],
)
def test_an_unsupported_setting_is_rejected(bands, options, message):
    with pytest.raises(InputError, match=message):
        build_model(bands=bands, data_preprocessor=PREPROCESSOR | options)


def test_a_model_without_input_statistics_is_refused():
    with pytest.raises(InputError, match="neither bands nor data_preprocessor"):
        build_model()


@pytest.mark.parametrize("segmentor", ["EncoderDecoder", "SceneSegmentor"])
def test_the_recursive_head_names_its_segmentor(segmentor):
    head = STOCK_HEAD | dict(type="RecursiveDenoisingHead")
    with pytest.raises(InputError, match=r'model\.type="DiffusionSegmentor"'):
        build_model(type=segmentor, data_preprocessor=PREPROCESSOR, decode_head=head)


def test_the_recursive_head_names_inherited_parameters():
    with pytest.raises(InputError, match=r"\['channels'\].*_delete_=True"):
        build_model(type="DiffusionSegmentor", bands=RGB, decode_head=STOCK_HEAD | RECURSIVE_HEAD)


def test_the_stock_ddp_wrapper_cannot_skip_updates(monkeypatch):
    model = build_model(type="DiffusionSegmentor", bands=RGB, decode_head=RECURSIVE_HEAD)
    monkeypatch.setattr(diffusion, "is_distributed", lambda: True)
    with pytest.raises(InputError, match="SceneDataParallel"):
        model(**model.data_preprocessor(make_batch(), True), mode="loss")
