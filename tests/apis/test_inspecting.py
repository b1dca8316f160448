import json
import shutil

import pytest
import torch
from stored_models import read_fixture, write_model

from mmseg_diff import apis
from mmseg_diff.checkpoints import FORMAT, read_checkpoint
from mmseg_diff.cli import main
from mmseg_diff.errors import FileError


def test_a_model_file_alone_holds_its_validation_scores(tmp_path, training_artifacts, capsys):
    path = shutil.copy(training_artifacts.model, tmp_path / "shared.pth")
    expected = json.loads(training_artifacts.model.with_name("metrics.json").read_text())
    model = apis.info(path)
    assert (model.window, model.iterations, model.scores["scene_count"]) == ((64, 64), 60, 3)
    assert all(model.scores[key] == expected[key] for key in ("mIoU", "OA", "per_class"))
    assert "dataset" not in model.scores and b"district3" not in path.read_bytes()
    main(["info", str(path)])
    text = capsys.readouterr().out
    for part in ("3 of uint8", "optional", "64 x 64 px", "building", f"{expected['mIoU']:.2f}"):
        assert part in text


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_format_is_described(tmp_path, version, capsys):
    for entry in read_fixture(version).values():
        path = write_model(tmp_path / "model.pth", entry)
        model = apis.info(path)
        assert (model.format, model.legend.classes) == (version, ("a", "b", "c"))
        assert (model.bands.pixel_metres, model.bands.height) == (0.5, "above_ground")
        assert model.steps == entry["record"]["model"]["decode_head"]["num_steps"]
        main(["info", str(path)])
        text = capsys.readouterr().out
        assert "required" in text and "no validation scores" in text


def test_an_earlier_model_takes_only_its_own_runs_scores(tmp_path):
    path = write_model(tmp_path / "model.pth", read_fixture(2)["pkdiff_fast"])
    for classes, expected in (("abc", 12.5), ("xyz", None)):
        report = {"mIoU": 12.5, "per_class": dict.fromkeys(classes), "scenes": {}}
        (tmp_path / "metrics.json").write_text(json.dumps(report))
        assert (apis.info(path).scores or {}).get("mIoU") == expected


def test_checkpoints_without_a_usable_record(tmp_path, training_artifacts):
    path, checkpoint = tmp_path / "other.pth", read_checkpoint(training_artifacts.model)
    record = checkpoint.pop("mmseg_diff")
    torch.save(checkpoint, path)
    assert apis.info(path).legend.classes == tuple(record["classes"])
    for content, message in (
        ({"weight": torch.zeros(1)}, "not a segmentation model"),
        (checkpoint | {"mmseg_diff": record | {"format": FORMAT + 1}}, "Upgrade"),
    ):
        torch.save(content, path)
        with pytest.raises(FileError, match=message):
            apis.info(path)
