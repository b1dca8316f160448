"""Runs and tests lose no file, resume only their own run, and save no local path."""

import json
import os
import shutil
import signal
import zipfile

import pytest
import rasterio
import torch
from helpers import read_raster, read_weights, write_raster
from mmengine.config import Config
from mmengine.hooks import Hook

from mmseg_diff import apis
from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.engine.class_order import compute_class_order
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.engine.runner import SceneRunner
from mmseg_diff.errors import FileError, InputError
from mmseg_diff.files import Manifest, check_outputs

NO_VALIDATION = {"val_cfg": None, "val_dataloader": None, "val_evaluator": None}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


def reorder_classes(config, order):
    legend = load_config(config).legend
    return {
        f"legend.{key}": [legend[key][i] for i in order] for key in ("classes", "palette", "values")
    }


def test_no_output_replaces_an_input_under_any_name(tmp_path):
    source = tmp_path / "a.tif"
    source.write_text("data")
    (tmp_path / "soft.tif").symlink_to(source)
    (tmp_path / "hard.tif").hardlink_to(source)
    (tmp_path / "link").symlink_to(tmp_path)
    for name in ("a.tif", "soft.tif", "hard.tif", "link/a.tif"):
        with pytest.raises(FileError, match="is the input"):
            check_outputs([tmp_path / name], [source], overwrite=True)
    with pytest.raises(FileError, match="another output"):
        check_outputs([tmp_path / "b.tif", tmp_path / "link/b.tif"], [], overwrite=True)


def test_an_edited_file_is_no_longer_the_commands_own(tmp_path):
    path = tmp_path / "results.md"
    path.write_text("scores")
    Manifest(tmp_path, ".report").record_files([path])
    check_outputs([path], [], False, Manifest(tmp_path, ".report").is_own_file)
    path.write_text("scores, and notes")
    with pytest.raises(FileError, match="--overwrite"):
        check_outputs([path], [], False, Manifest(tmp_path, ".report").is_own_file)


def test_a_second_demo_and_a_comparison_keep_the_users_files(tmp_path, training_artifacts):
    for name in (".demo", "config.py", "results.csv"):
        (tmp_path / name).write_text("# edited")
    with pytest.raises(FileError, match=r"config\.py exists"):
        apis.demo(tmp_path)
    with pytest.raises(FileError, match=r"results\.csv exists"):
        apis.compare([training_artifacts.config], tmp_path)
    assert set(read_files(tmp_path).values()) == {b"# edited"}


def test_testing_replaces_only_its_own_files(tmp_path, training_artifacts):
    data, config, model = training_artifacts
    work_directory, maps = tmp_path / "run", tmp_path / "maps"
    shutil.copytree(model.parent, work_directory)
    (work_directory / "metrics.json").write_text('{"confusion": "of the training"}')
    for options, cause in (
        (dict(out=data / "val/labels", overwrite=True), "holds input data"),
        (dict(show_dir=data / "train/images", overwrite=True), "holds input data"),
        (dict(out=data / "val/images/maps"), "holds input data"),
        (dict(out=maps, show_dir=maps), "another output"),
    ):
        with pytest.raises(FileError, match=cause):
            apis.test(config, model, work_directory, **options)
    write_raster(maps / "district3.png", read_raster(data / "val/labels/district3.tif"), False)
    with pytest.raises(FileError, match="--overwrite"):
        apis.test(config, model, work_directory, out=maps)
    apis.test(config, model, work_directory, out=maps, overwrite=True)
    scores = apis.test(config, model, work_directory, out=maps)
    with pytest.raises(FileError, match="--overwrite"):
        apis.test(config, model, work_directory, show_dir=maps)
    assert not list(data.rglob("vis_data")) and not (maps / "vis_data").exists()
    assert "of the training" in (work_directory / "metrics.json").read_text()
    assert json.loads((work_directory / "test_metrics.json").read_text())["mIoU"] == scores["mIoU"]


def test_a_refused_resume_changes_nothing(tmp_path, training_artifacts):
    data, config, model = training_artifacts
    work_directory = shutil.copytree(model.parent, tmp_path / "run")
    other_data = shutil.copytree(data, tmp_path / "data")
    for path in other_data.glob("train/images/*.tif"):
        with rasterio.open(path, "r+") as raster:
            raster.write(raster.read()[:, ::-1])
    expected = read_files(work_directory)
    for options, cause in (
        ({"data_root": str(other_data)}, "other images or labels"),
        ({"legend.classes": list("abcde")}, "has the classes"),
        (reorder_classes(config, [1, 0, 2, 3, 4]), "has the classes"),
        ({"model.decode_head.recursive": False, "model.decode_head.herd": None}, "another model"),
        ({"load_from": str(model)}, "did not start from"),
        ({"load_from": str(work_directory / "model.pth")}, "is the model to fine-tune"),
    ):
        with pytest.raises(InputError, match=cause):
            apis.train(config, work_directory, True, {**NO_VALIDATION, **options})
    with pytest.raises(FileError, match="is the model to fine-tune"):
        apis.train(config, work_directory, False, options)
    assert read_files(work_directory) == expected


def test_ctrl_c_saves_a_checkpoint(tmp_path, training_artifacts):
    class Interrupt(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            if runner.iter == 1:
                os.kill(os.getpid(), signal.SIGINT)

    options = {"work_dir": str(tmp_path), "experiment_name": "interrupted", **NO_VALIDATION}
    runner = SceneRunner.from_cfg(load_config(training_artifacts.config, options))
    runner.register_hook(Interrupt())
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    assert read_checkpoint(tmp_path / "iter_2.pth")["meta"]["iter"] == 2


def test_classes_are_matched_by_name(tmp_path, training_artifacts):
    assert compute_class_order(["a", "b", "c"], ["new", "A", "b"]) == [2, 0, 1]
    _, config, model = training_artifacts
    order = [2, 0, 1, 4, 3]
    options = reorder_classes(config, order)
    assert apis.test(config, model, tmp_path, cfg_options=options) == apis.test(
        config, model, tmp_path
    )

    frozen = {"optim_wrapper.optimizer.lr": 0.0, "train_cfg.max_iters": 1, **NO_VALIDATION}
    tuned = apis.train(
        config, tmp_path / "run", False, {"load_from": str(model), **options, **frozen}
    )
    original, reordered = load_model(model).segmentor, load_model(tuned).segmentor
    statistics = {key: value for key, value in read_weights(model).items() if ".running_" in key}
    reordered.load_state_dict(statistics, strict=False)  # The one iteration has moved them.
    pixels, noise = 200 * torch.rand(1, 4, 64, 64), original.draw_noise()
    torch.testing.assert_close(
        reordered.compute_window_logits(pixels, noise[:, order]).softmax(1),
        original.compute_window_logits(pixels, noise).softmax(1)[:, order],
        atol=1e-4,
        rtol=0,
    )


def test_fine_tuning_with_another_class_keeps_the_shared_ones(tmp_path, training_artifacts):
    _, config, model = training_artifacts
    options = reorder_classes(config, [0, 0, 1, 2, 3, 4])
    options["legend.classes"][0], options["legend.values"][0] = "new", 9
    options["legend.palette"][0] = (1, 2, 3)
    options |= {"optim_wrapper.optimizer.lr": 0.0, "train_cfg.max_iters": 1, **NO_VALIDATION}
    tuned = apis.train(config, tmp_path, False, {"load_from": str(model), **options})
    actual, expected = read_weights(tuned), read_weights(model)
    key = "decode_head.denoiser.priors.0.weight"
    assert torch.equal(actual[key][1:], expected[key])
    key = "decode_head.herd.gate.0.weight"
    assert torch.equal(actual[key][:, 7:], expected[key][:, 5:])


def test_checkpoints_hold_no_path_and_saved_configs_keep_text(tmp_path, training_artifacts):
    names = ["{{ fileDirname }}", "{{$HOME:x}}", "{{_base_.model}}", "d", "e"]
    options = {"legend.classes": names, "load_from": str(training_artifacts.model)}
    options |= {"train_cfg.max_iters": 1, **NO_VALIDATION}
    model = apis.train(training_artifacts.config, tmp_path, cfg_options=options)
    for path in (model, tmp_path / "iter_1.pth"):
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
            assert tmp_path.parent.name.encode() not in archive.read(name)
    for path in (tmp_path / "town.py", *tmp_path.glob("*/vis_data/config.py")):
        assert Config.fromfile(path).legend.classes == names


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_a_config_in_another_encoding_is_named(tmp_path, encoding):
    (tmp_path / "a.py").write_text("name = 'forêt'", encoding)
    with pytest.raises(FileError, match=r"a\.py .* Save it as UTF-8"):
        load_config(tmp_path / "a.py")
