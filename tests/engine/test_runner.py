import json
import os
import shutil

import numpy as np
import pytest
import torch
from helpers import SMALL_FAST, assert_same_weights, read_raster, read_weights, write_raster
from mmengine.logging import MessageHub
from mmengine.optim import OptimWrapper
from mmseg.registry import MODELS

from mmseg_diff import apis
from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.engine import WarmupCosineLR
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.engine.weights import load_matching_weights
from mmseg_diff.errors import InputError
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.survey.layout import list_split_scenes

NO_VALIDATION = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)


def test_training_converges_on_the_synthetic_data(training_artifacts):
    assert json.loads((training_artifacts.model.parent / "metrics.json").read_text())["mIoU"] > 50
    assert "optimizer" not in torch.load(training_artifacts.model, weights_only=True)


def test_a_resumed_run_equals_an_uninterrupted_run(tmp_path, training_artifacts, device):
    options = {"train_cfg.max_iters": 5, "default_hooks.checkpoint.interval": 3, **NO_VALIDATION}
    options["model.backbone.drop_path_rate"] = 0.3
    uninterrupted = apis.train(training_artifacts.config, tmp_path / "a", cfg_options=options)
    (tmp_path / "b").mkdir()
    shutil.copy(tmp_path / "a/iter_3.pth", tmp_path / "b")
    resumed = apis.train(
        training_artifacts.config, tmp_path / "b", resume=True, cfg_options=options
    )
    assert (tmp_path / "b/iter_3.pth").exists()
    assert_same_weights(read_weights(resumed), read_weights(uninterrupted), device)


def test_a_new_run_keeps_the_earlier_results_and_logs_to_tensorboard(tmp_path, training_artifacts):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shutil.copy(training_artifacts.model, tmp_path)
    options = {
        "train_cfg.max_iters": 2,
        "visualizer.vis_backends": [dict(type="TensorboardVisBackend")],
    }
    apis.train(
        training_artifacts.config,
        tmp_path,
        cfg_options=options | {"default_hooks.logger.interval": 1},
    )
    assert (
        next(tmp_path.glob("before_*/model.pth")).read_bytes()
        == training_artifacts.model.read_bytes()
    )
    events = EventAccumulator(str(next(tmp_path.glob("*/vis_data")))).Reload()
    assert {"loss", "mIoU"} <= set(events.Tags()["scalars"])


def test_resuming_a_finished_run_validates_it(tmp_path, training_artifacts):
    for name in ("iter_60.pth", "model.pth"):
        shutil.copy(training_artifacts.model.parent / name, tmp_path)
    apis.train(training_artifacts.config, tmp_path, resume=True)
    assert (tmp_path / "metrics.json").read_text() == (
        training_artifacts.model.parent / "metrics.json"
    ).read_text()


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path, training_artifacts):
    with pytest.raises(InputError, match="loss is not finite"):
        apis.train(
            training_artifacts.config, tmp_path, cfg_options={"optim_wrapper.optimizer.lr": 1e20}
        )
    assert not (tmp_path / "model.pth").exists()


def test_fine_tuning_on_other_classes(tmp_path, training_artifacts):
    shutil.copytree(
        training_artifacts.data, tmp_path / "data", ignore=shutil.ignore_patterns("classes.csv")
    )
    for path in tmp_path.glob("data/*/labels/*.tif"):
        write_raster(path, 255 * (read_raster(path) == 1).astype(np.uint8), False)
    config = apis.init(
        tmp_path / "data", tmp_path / "c.py", iters=1, start_from=training_artifacts.model
    )
    config.write_text(
        config.read_text()
        + training_artifacts.config.read_text().split("pipeline=test_pipeline))")[1]
    )
    model = apis.train(config, tmp_path / "run", cfg_options={"optim_wrapper.optimizer.lr": 0.0})
    assert load_model(model).inputs.legend.classes == ("background", "foreground")
    before, after = read_weights(training_artifacts.model), read_weights(model)
    assert all(torch.equal(after[key], before[key]) for key in after if key.startswith("backbone"))


@pytest.mark.parametrize(
    "option, value, message",
    [
        ("model.neck.out_channels", 32, "does not fit"),
        ("bands.mean", [0, 0, 0], "was trained with bands"),
    ],
)
def test_a_checkpoint_is_tested_only_under_its_own_config(
    tmp_path, training_artifacts, option, value, message
):
    with pytest.raises(InputError, match=message):
        apis.test(
            training_artifacts.config,
            training_artifacts.model,
            tmp_path,
            cfg_options={option: value},
        )


@pytest.mark.parametrize("max_iters", [20, 200])
def test_the_cosine_schedule_scales_with_max_iters_and_restarts(max_iters):
    def generate_rates(**options):
        optimiser = OptimWrapper(torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2.0))
        scheduler = WarmupCosineLR(optimiser, end=max_iters, by_epoch=False, **options)
        for _ in range(max_iters):
            yield optimiser.get_lr()["lr"][0]
            optimiser.optimizer.step()
            scheduler.step()

    def compute_cosine_decay(count):
        return list(1 + np.cos(np.pi * np.arange(count) / count))

    warmup_steps = max_iters // 10
    assert list(generate_rates(warmup=0.1)) == pytest.approx(
        [
            *np.linspace(2 / warmup_steps, 2, warmup_steps),
            *compute_cosine_decay(max_iters - warmup_steps),
        ]
    )
    assert list(generate_rates(warmup=0, cycles=2)) == pytest.approx(
        2 * compute_cosine_decay(max_iters // 2)
    )


class DirectoryCreator:
    """Unpickling this creates a directory."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_job_runs_pickled_code(tmp_path, training_artifacts):
    checkpoint, path = (
        read_checkpoint(training_artifacts.model.parent / "iter_60.pth"),
        tmp_path / "iter_60.pth",
    )
    torch.save({**checkpoint, "extra": DirectoryCreator(tmp_path / "marker")}, path)
    resnet = dict(_delete_=True, type="ResNet", depth=18, base_channels=8, pretrained=str(path))
    pretrained = {"model.backbone": resnet, "model.neck.in_channels": [8, 16, 32, 64]}
    jobs = [
        lambda: apis.predict(path, training_artifacts.data / "val", tmp_path / "maps"),
        lambda: apis.export(path, tmp_path / "a.onnx"),
        lambda: apis.test(training_artifacts.config, path, tmp_path / "test"),
        lambda: apis.train(training_artifacts.config, tmp_path, resume=True),
        lambda: apis.train(
            training_artifacts.config, tmp_path / "tune", cfg_options={"load_from": str(path)}
        ),
        lambda: apis.train(training_artifacts.config, tmp_path / "stock", cfg_options=pretrained),
    ]
    for job in jobs:
        with pytest.raises(InputError, match="could run code"):
            job()
    assert not (tmp_path / "marker").exists()


def test_no_job_runs_a_stored_config(tmp_path, training_artifacts):
    checkpoint, marker = (
        read_checkpoint(training_artifacts.model.parent / "iter_60.pth"),
        tmp_path / "marker",
    )
    code = f"import os; os.mkdir({str(marker)!r})"
    checkpoint["meta"].update(config=code, cfg=code)
    checkpoint["mmseg_diff"]["model"]["neck"] = dict(type="os.mkdir", path=str(marker))
    torch.save(checkpoint, tmp_path / "iter_60.pth")
    with pytest.raises(InputError, match="not a registered model part"):
        load_model(tmp_path / "iter_60.pth")
    backbone = dict(type="TIMMBackbone", model_name="resnet18", norm_layer="os.mkdir")
    checkpoint["mmseg_diff"]["model"].update(neck=None, backbone=backbone)
    torch.save(checkpoint, tmp_path / "norm.pth")
    with pytest.raises(InputError, match=r"'os\.mkdir', which is not a registered"):
        load_model(tmp_path / "norm.pth")
    checkpoint["mmseg_diff"] = read_checkpoint(training_artifacts.model)["mmseg_diff"]
    torch.save(checkpoint, tmp_path / "iter_60.pth")
    apis.train(
        training_artifacts.config,
        tmp_path,
        resume=True,
        cfg_options={"train_cfg.max_iters": 61, **NO_VALIDATION},
    )
    assert not marker.exists() and read_checkpoint(tmp_path / "model.pth")["meta"]["iter"] == 61


def test_damaged_newer_and_stock_checkpoints(tmp_path, training_artifacts):
    path, checkpoint = tmp_path / "model.pth", read_checkpoint(training_artifacts.model)
    path.write_bytes(training_artifacts.model.read_bytes()[:5000])
    with pytest.raises(InputError, match="truncated"):
        load_model(path)
    torch.save({**checkpoint, "mmseg_diff": {"format": 99}}, path)
    with pytest.raises(InputError, match="Upgrade mmseg_diff"):
        load_model(path)
    message_hub = MessageHub("stock")
    message_hub.update_scalar("train/loss", 0.5)
    torch.save(
        {
            "state_dict": {"a": torch.ones(1)},
            "message_hub": message_hub.state_dict(),
            "n": np.float32(2),
        },
        path,
    )
    assert read_checkpoint(path)["state_dict"]["a"] == 1


def test_tta_averages_the_scene_and_its_mirror_images(tmp_path, training_artifacts, device):
    apis.test(training_artifacts.config, training_artifacts.model, tmp_path, tta=True, out=tmp_path)
    model = load_model(training_artifacts.model, device).segmentor
    reader = SceneReader(list_split_scenes(training_artifacts.data, "val")[0], model.bands)
    pixels = torch.from_numpy(reader.read(reader.region))
    views = [
        model.predict([pixels.flip(axes)])[0].seg_logits.data.exp().flip(axes)
        for axes in ((), (1,), (2,))
    ]
    actual = read_raster(tmp_path / "district3.png")[0]
    assert (actual == sum(views).argmax(0).numpy()).mean() > (0.9995 if device == "cpu" else 0.998)
    assert (actual != views[0].argmax(0).numpy()).mean() > 0.002


def test_fine_tuning_without_height_keeps_the_stems_optical_weights(tmp_path, training_artifacts):
    config = apis.init(
        training_artifacts.data,
        tmp_path / "c.py",
        iters=1,
        height="none",
        start_from=training_artifacts.model,
    )
    config.write_text(config.read_text() + SMALL_FAST)
    options = NO_VALIDATION | {"optim_wrapper.optimizer.lr": 0}
    stem_key = "backbone.network.stem_0.weight"
    actual = read_weights(apis.train(config, tmp_path, cfg_options=options))[stem_key]
    assert torch.equal(actual, read_weights(training_artifacts.model)[stem_key][:, :3])


def test_fine_tuning_does_not_load_height_weights_into_an_extra_band(
    training_artifacts, mmseg_scope
):
    settings = load_config(training_artifacts.config).model
    settings.bands.update(mean=[100] * 4, std=[50] * 4)
    model, stem_key = MODELS.build(settings), "backbone.network.stem_0.weight"
    initial_weight = model.state_dict()[stem_key].clone()
    load_matching_weights(
        model, read_checkpoint(training_artifacts.model), training_artifacts.model
    )
    assert torch.equal(model.state_dict()[stem_key], initial_weight)
    assert torch.equal(model.window_size, read_weights(training_artifacts.model)["window_size"])


@pytest.mark.parametrize("tta", [False, True])
def test_batching_small_scenes_keeps_the_scores(tmp_path, training_artifacts, capsys, tta):
    options = {"model.tuned": False, "default_hooks.logger.interval": 1}
    batched_scores = apis.test(
        training_artifacts.config, training_artifacts.model, tmp_path, tta, cfg_options=options
    )
    assert "[1/1]" in capsys.readouterr().out
    options["model.test_cfg.batch_size"] = 1
    unbatched_scores = apis.test(
        training_artifacts.config, training_artifacts.model, tmp_path, tta, cfg_options=options
    )
    assert "[3/3]" in capsys.readouterr().out
    assert batched_scores["mIoU"] == pytest.approx(unbatched_scores["mIoU"], abs=0.01)
