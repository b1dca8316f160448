"""Checkpoints of earlier releases load and give the same output."""

import pytest
import torch
from helpers import (
    assert_same_confusion,
    assert_same_weights,
    read_confusion,
    read_raster,
    read_weights,
    run_mmseg_tool,
)
from mmengine.config import Config
from stored_models import compute_probabilities, read_fixture, write_model

from mmseg_diff import apis, config_path
from mmseg_diff.engine.model_file import FORMAT
from mmseg_diff.engine.resuming import restore_earlier_recipe

# How the shipped configs of earlier releases differed from the current ones.
RELEASE_0_2 = {
    "model_format": 2,
    "optim_wrapper.paramwise_cfg.custom_keys": {"_delete_": True, "backbone": {"lr_mult": 0.3}},
    "train_dataloader.dataset.balance_classes": False,
    "train_dataloader.dataset.pipeline": [
        {"type": name} for name in ("OpticalJitter", "RandomDihedral", "PackScene")
    ],
}
RELEASE_0_1 = RELEASE_0_2 | {
    "model_format": 1,
    "model.backbone.sees_height": False,
    "model.test_cfg.span": None,
    "model.neck.windows": (8, 8, 8),
    "model.decode_head.num_steps": 2,
    "model.decode_head.train_steps": 2,
    "optim_wrapper.optimizer.type": "AdamW",
    "optim_wrapper.optimizer.betas": (0.9, 0.999),
    "optim_wrapper.paramwise_cfg.custom_keys": {"_delete_": True, "backbone": {"lr_mult": 0.1}},
    "train_dataloader.dataset.mosaic": False,
}
SHORT_RUN = {"train_cfg.max_iters": 5, "default_hooks.checkpoint.interval": 3}


def get_paper_pkdiff_of_release_0_2():
    model = read_fixture(1)["pkdiff"]["record"]["model"]
    parts = {f"model.{key}": {**model[key], "_delete_": True} for key in ("backbone", "neck")}
    parts["model.decode_head.denoiser"] = {**model["decode_head"]["denoiser"], "_delete_": True}
    parts["model.decode_head.herd"] = {**model["decode_head"]["herd"], "_delete_": True}
    settings = {"model.decode_head.num_steps": 1, "model.test_cfg.crop_size": 160}
    return {"model_format": 2, **parts, **settings}


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_stored_models_give_their_releases_output(tmp_path, version, device):
    tolerance = 1e-4 if device == "cpu" else 5e-3
    for name, entry in read_fixture(version).items():
        assert entry["record"]["format"] == version
        actual = compute_probabilities(write_model(tmp_path / f"{name}.pth", entry), device)
        torch.testing.assert_close(
            actual, torch.tensor(entry["probabilities"]), atol=tolerance, rtol=0
        )


def test_a_large_run_of_release_0_2_resumes_with_its_learning_rates():
    cfg = Config.fromfile(config_path("pkdiff_fast/folder_large.py"))
    restore_earlier_recipe(cfg, 2)
    assert cfg.optim_wrapper.paramwise_cfg.custom_keys == {"backbone": {"lr_mult": 0.15}}


@pytest.mark.parametrize(
    "name, release_options",
    [("pkdiff-fast", RELEASE_0_1), ("pkdiff-fast", RELEASE_0_2), ("pkdiff", None)],
)
def test_an_earlier_run_resumes_and_tests_under_the_current_config(
    tmp_path, training_artifacts, name, release_options, device
):
    from mmseg.apis import inference_model, init_model

    config, options = training_artifacts.config, SHORT_RUN
    if name == "pkdiff":
        config = apis.init(training_artifacts.data, tmp_path / "paper.py", name, batch_size=2)
        options = SHORT_RUN | {"train_dataloader.dataset.window_size": 32}
        release_options = get_paper_pkdiff_of_release_0_2()
    original = apis.train(config, tmp_path / "original", cfg_options=options | release_options)
    (tmp_path / "resumed").mkdir()
    (tmp_path / "original/iter_3.pth").rename(tmp_path / "resumed/iter_3.pth")
    resumed = apis.train(config, tmp_path / "resumed", resume=True, cfg_options=options)
    assert_same_weights(read_weights(resumed), read_weights(original), device)

    expected = read_confusion(original.parent)
    apis.test(config, original, tmp_path / "api")
    run_mmseg_tool("test.py", config, original, "--work-dir", tmp_path / "stock")
    for directory in ("api", "stock"):
        assert_same_confusion(read_confusion(tmp_path / directory), expected, device)

    image = next(training_artifacts.data.glob("val/images/*.tif"))
    apis.predict(original, image, tmp_path / "map.tif")
    result = inference_model(init_model(str(config), str(original), device), str(image))
    assert (
        result.pred_sem_seg.data.cpu().numpy() == read_raster(tmp_path / "map.tif")
    ).mean() > 0.999
