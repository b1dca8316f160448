"""Windows, batches and blocks shrink as the band and class counts grow."""

import pytest
import torch
from mmseg.structures import SegDataSample
from small_models import build_model, make_model_config

from mmseg_diff.models.segmentors.predictor import WindowPredictor

pytestmark = pytest.mark.usefixtures("mmseg_scope")


def build_predictor(band_count, class_count):
    options = {
        "model.bands": dict(mean=[0] * band_count, std=[1] * band_count),
        "model.backbone": dict(pretrained=False, depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)),
        "model.tuned": False,
    }
    model = build_model(make_model_config("pkdiff-fast", class_count, False, options))
    return WindowPredictor(model.eval())


@pytest.mark.parametrize(
    "band_count, class_count, expected_side, expected_batch_size",
    [(13, 20, 768, 16), (225, 7, 320, 1), (3, 100, 480, 3), (512, 250, 256, 1)],
)
def test_windows_and_batches_follow_the_depth(
    band_count, class_count, expected_side, expected_batch_size
):
    predictor = build_predictor(band_count, class_count)
    assert predictor.build_grid((50_000, 50_000)).window == (expected_side, expected_side)
    assert predictor.get_batch_size((256, 256)) == expected_batch_size


def test_evaluation_omits_large_logits_unless_augmentation_averages_them():
    predictor, scene = build_predictor(3, 40), torch.randn(3, 40, 50)
    predictor.pixel_limit = 1000
    model, metainfo = predictor.model, dict(nodata=None, ori_shape=(40, 50))
    model.predictor = predictor
    (actual,) = model.predict([scene], [SegDataSample(metainfo=metainfo)])
    (expected,) = model.predict([scene], [SegDataSample(metainfo=dict(metainfo, flip=False))])
    assert "seg_logits" not in actual and expected.seg_logits.data.shape == (40, 40, 50)
    assert (actual.pred_sem_seg.data == expected.pred_sem_seg.data).float().mean() > 0.999
