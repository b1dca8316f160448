"""The command line: init, check, the demo, and error messages."""

import json
import shutil
import sys
from functools import partial

import numpy as np
import pytest
from helpers import (
    make_noise_image,
    read_raster,
    run_checked_command,
    run_command,
    write_data_directory,
    write_raster,
)
from mmengine.config import Config

from mmseg_diff import apis
from mmseg_diff.cli import main
from mmseg_diff.datasets.town import write_town

SPECIAL_NAMES = ['=1+1 "a" <b>', "{{ fileDirname }} {{$HOME}} \\ 'é'", "{{_base_.x}}"]


def run_failing_command(*arguments):
    """Run a command that must fail, and return its exit message."""
    with pytest.raises(SystemExit) as error:
        main([str(argument) for argument in arguments])
    assert (
        error.value.code.startswith("mmseg-diff: error: ") and "Traceback" not in error.value.code
    )
    return error.value.code


def test_init_escapes_special_characters_in_names_and_paths(tmp_path):
    root = tmp_path / "it's {{$HOME}} é"
    write_data_directory(root, splits={"": 1})
    scene_name = "{{{fileDirname}}} '\"\n{{$HOME:x}}"
    for path in list(root.glob("*/*.tif")):
        path.rename(path.with_stem(scene_name))
    rows = [f'{i},"{name.replace(chr(34), chr(34) * 2)}"' for i, name in enumerate(SPECIAL_NAMES)]
    (root / "classes.csv").write_text("\n".join(["value,name", *rows]))
    main(["init", str(root), "--out", str(tmp_path / "c.py"), "--iters", "7", "--batch-size", "3"])
    cfg = Config.fromfile(tmp_path / "c.py")
    assert cfg.holdout.blocks[0][0] == scene_name
    assert cfg.legend.classes == SPECIAL_NAMES and cfg.test_dataloader.dataset.data_root == str(
        root
    )
    assert (
        cfg.train_cfg.max_iters,
        cfg.train_dataloader.batch_size,
        cfg.model.decode_head.num_classes,
    ) == (7, 3, 3)
    assert "--overwrite" in run_failing_command("init", root, "--out", tmp_path / "c.py")


def test_check_reports_class_fractions_contact_sheet_and_all_problems(
    tmp_path, training_artifacts, capsys
):
    data = shutil.copytree(training_artifacts.data, tmp_path / "data")
    config = apis.init(data, tmp_path / "c.py")
    main(["check", str(config), "--out", str(tmp_path / "sheet.png")])
    fraction = np.mean([read_raster(path) == 1 for path in data.glob("train/labels/*")])
    assert f"building | {fraction:6.2%}" in capsys.readouterr().out
    # Two scenes in a row, 16 px apart, each of three panels that are 2 px apart.
    assert read_raster(tmp_path / "sheet.png").shape[2] == 2 * (3 * 256 + 2 * 2) + 16

    (data / "train/dsm/district0.tif").unlink()
    (data / "train/labels/district1.tif").write_bytes(b"")
    write_raster(data / "val/images/district3.tif", make_noise_image((160, 160), 4))
    commands = (
        ["check", config, "--out", tmp_path / "sheet.png"],
        ["train", config, "--work-dir", tmp_path / "run"],
        ["init", data, "--out", tmp_path / "d.py"],
    )
    for command in commands:
        message = run_failing_command(*command)
        assert "district0.tif has no DSM" in message and "district1.tif is empty" in message
        assert "district3.tif has 4 bands, but the model expects 3" in message


def test_input_errors_exit_with_one_message(tmp_path, training_artifacts):
    out = ["--out", tmp_path / "map.tif"]
    assert "nowhere does not exist" in run_failing_command("init", tmp_path / "nowhere")
    assert "is not a config file" in run_failing_command("train", tmp_path / "nowhere.py")
    assert "--dsm" in run_failing_command(
        "predict",
        training_artifacts.model,
        write_raster(tmp_path / "a.tif", make_noise_image()),
        *out,
    )
    assert "b.tif has 1 band," in run_failing_command(
        "predict",
        training_artifacts.model,
        write_raster(tmp_path / "b.tif", make_noise_image(bands=1)),
        *out,
    )
    assert "is not a" in run_failing_command(
        "predict", training_artifacts.config, tmp_path / "a.tif", *out
    )
    assert not (tmp_path / "map.tif").exists()


def test_demo_writes_its_outputs(tmp_path, monkeypatch, short_timing):
    monkeypatch.setattr("mmseg_diff.apis.demonstration.write_town", partial(write_town, size=160))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    page = apis.demo(tmp_path, iters=2)
    assert {"config.py", "data", "model.pth", "map.tif"} <= {
        path.name for path in tmp_path.iterdir()
    }
    assert "Written by" in (tmp_path / "config.py").read_text()
    assert (
        f"<td>{json.loads((tmp_path / 'metrics.json').read_text())['mIoU']:.1f}</td>"
        in page.read_text()
    )
    assert "holds other files" in run_failing_command("demo", "--out", tmp_path / "data")


def test_cli_and_geo_import_no_torch_and_importing_mmseg_registers_the_plugin():
    code = """
import sys, mmseg_diff.cli, mmseg_diff.geo.survey.audit, mmseg_diff.geo.writers.pictures
from mmseg_diff.apis import init
assert not {"torch", "mmengine", "mmseg"} & set(sys.modules)
from mmseg.registry import MODELS, TRANSFORMS
assert MODELS.get("PKDLoss") and TRANSFORMS.get("LoadImageFromFile").__module__.startswith("mmcv")
"""
    assert run_checked_command(sys.executable, "-c", code) == ""


STOCK_MODEL_SCRIPT = """
import hashlib, sys, torch
if sys.argv[1] == "with":
    import mmseg_diff.plugin
    for stream in (sys.stdout, sys.stderr):
        print("imported", file=stream, flush=True)
from mmengine import Config, init_default_scope
from mmseg import __path__ as root
from mmseg.registry import MODELS

init_default_scope("mmseg")
torch.manual_seed(0)
model = MODELS.build(Config.fromfile(root[0] + "/.mim/configs/_base_/models/fast_scnn.py").model)
logits = model.eval()(torch.rand(1, 3, 64, 64), mode="tensor")
print(hashlib.sha256(logits.detach().numpy().tobytes()).hexdigest())
assert ("mmseg_diff" in sys.modules) == (sys.argv[1] == "with")
"""


def test_plugin_prints_nothing_and_changes_no_stock_result():
    actual = run_command(sys.executable, "-c", STOCK_MODEL_SCRIPT, "with")
    assert actual.returncode == 0, actual.stderr
    assert actual.stdout.startswith("imported\n") and actual.stderr.startswith("imported\n")
    expected = run_checked_command(sys.executable, "-c", STOCK_MODEL_SCRIPT, "without")
    assert actual.stdout.split()[-1] == expected.split()[-1]
