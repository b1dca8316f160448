"""The paths that exist only on CUDA: NCCL, loss scaling, Triton kernels and CUDA graphs."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import (
    REPO,
    SMALL_WNET,
    format_options,
    read_confusion,
    read_raster,
    run_checked_command,
    write_vaihingen,
)

from mmseg_diff import apis
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.stitching import predict_scene
from mmseg_diff.models.tuning.compilation import compile_for_shapes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU")


def test_the_paper_config_trains_compiled_and_tests_over_nccl(tmp_path):
    write_vaihingen(tmp_path / "data/vaihingen")
    config, rank_count = REPO / "configs/pkdiff/vaihingen.py", torch.cuda.device_count()
    options = SMALL_WNET | {"model.decode_head.strides": "[1]", "model.compile": True}
    options |= {"train_cfg.max_iters": 150, "train_dataloader.dataset.window_size": 32}
    options |= {"optim_wrapper.optimizer.lr": 3e-3, "val_cfg": None}
    options |= {"val_dataloader": None, "val_evaluator": None}
    run_checked_command(
        REPO / "tools/dist_train.sh", config, rank_count, *format_options(options), cwd=tmp_path
    )
    model = tmp_path / "work_dirs/vaihingen/model.pth"
    run_checked_command(REPO / "tools/dist_test.sh", config, model, rank_count, cwd=tmp_path)
    assert json.loads((model.parent / "metrics.json").read_text())["mIoU"] > 80


@pytest.mark.parametrize("tuned", [True, False], ids=["bf16", "float16"])
def test_training_with_loss_scaling_converges(tmp_path, training_artifacts, tuned):
    apis.train(training_artifacts.config, tmp_path, amp=True, cfg_options={"model.tuned": tuned})
    confusion = read_confusion(tmp_path)
    assert confusion.trace() > 0.8 * confusion.sum()


def test_compiled_and_eager_probabilities_agree(training_artifacts):
    scene = torch.from_numpy(
        read_raster(training_artifacts.data / "val/images/district3.tif")
    ).float()
    scene = torch.cat([scene, torch.zeros_like(scene[:1])])
    model = load_model(training_artifacts.model, "cuda", compile=True).segmentor
    model.test_cfg = replace(model.test_cfg, crop_size=64, batch_size=2)
    predictor = WindowPredictor(model, flips=True)
    expected = predict_scene(predictor, scene)
    compile_for_shapes(predictor, [scene.shape[1:]])
    assert (predict_scene(predictor, scene) - expected).abs().mean() < 0.005
