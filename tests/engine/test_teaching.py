"""Labels from a teacher: sparse labels, unlabelled scenes and distillation."""

import shutil

import numpy as np
import pytest
import rasterio
import timm
import torch
from helpers import SMALL_FAST, assert_same_weights, read_raster, read_weights, write_raster
from kills import train_to_completion

from mmseg_diff import apis
from mmseg_diff.engine.teaching import hook
from mmseg_diff.engine.teaching.pseudo_labels import merge_labels, merge_predictions
from mmseg_diff.engine.teaching.teachers import ModelTeacher
from mmseg_diff.errors import DownloadError, InputError
from mmseg_diff.models import feature_probe


@pytest.fixture
def data(tmp_path, training_artifacts):
    return shutil.copytree(training_artifacts.data, tmp_path / "data")


@pytest.fixture
def small_probe(monkeypatch):
    """An untrained transformer, which leaves the work to the probe's per-pixel features."""

    def create_model(name, **options):
        return timm.create_model(name, embed_dim=12, depth=1, **options)

    monkeypatch.setattr(feature_probe, "create_pretrained_model", create_model)
    monkeypatch.setattr(feature_probe, "_STEP_COUNT", 400)
    monkeypatch.setattr(hook, "_MIN_PROBE_CROP_COUNT", 0)


def write_config(data, iters=1, **options):
    config = apis.init(data, data.parent / "student.py", iters=iters, batch_size=2, **options)
    config.write_text(config.read_text() + SMALL_FAST)
    return config


def keep_scribbles(data, spacing=20):
    """Keep one row of labels in ``spacing``, and return the full labels by file name."""
    full_labels = {}
    for path in data.glob("train/labels/*.tif"):
        with rasterio.open(path, "r+") as raster:
            full_labels[path.name] = labels = raster.read(1)
            is_kept = np.arange(len(labels))[:, None] % spacing == 3
            raster.write(np.where(is_kept, labels, 255).astype(np.uint8), 1)
    return full_labels


def read_pseudo_labels(work_directory, split="train"):
    paths = work_directory.glob(f"pseudo_labels/{split}-*/*.tif")
    return {path.name: read_raster(path)[0] for path in paths}


def test_mixed_labels_have_the_distribution_of_the_soft_target():
    torch.manual_seed(0)
    labels = torch.tensor([0, 3, 255], dtype=torch.uint8)[:, None].expand(3, 20_000)
    probabilities = torch.tensor([0.2, 0.5, 0.3, 0]).view(4, 1, 1).expand(4, 3, 20_000)
    merged = merge_labels(labels, probabilities, torch.tensor([True] * 3 + [False]), 0.4)
    actual = torch.stack([row.bincount(minlength=4) / len(row) for row in merged])
    expected = [[0.4 + 0.6 * 0.2, 0.6 * 0.5, 0.6 * 0.3, 0], [0, 0, 0, 1], [0, 1, 0, 0]]
    torch.testing.assert_close(actual, torch.tensor(expected), atol=0.01, rtol=0)


def test_a_class_that_one_teacher_lacks_keeps_the_others_probability():
    model, probe = torch.tensor([[0.1, 0.1, 0.8], [1, 0, 0]]).view(2, 3, 1, 1)
    known_classes = torch.tensor([[True, True, True], [True, True, False]])
    merged = merge_predictions([model, probe], list(known_classes))
    torch.testing.assert_close(merged.flatten(), torch.tensor([0.15, 0.05, 0.8]))


def test_full_labels_need_no_teacher(tmp_path, data, monkeypatch):
    monkeypatch.setattr(hook, "_MIN_PROBE_CROP_COUNT", 0)
    apis.train(write_config(data), tmp_path / "run")
    assert not list(tmp_path.glob("run/pseudo_labels*"))


def test_scribbles_are_propagated_and_again_after_an_edit(tmp_path, data, small_probe):
    full_labels, config = keep_scribbles(data), write_config(data)
    apis.train(config, tmp_path / "run")
    pseudo_labels = read_pseudo_labels(tmp_path / "run")
    assert pseudo_labels.keys() == full_labels.keys()
    for name, expected in full_labels.items():
        assert (pseudo_labels[name] == expected).mean() > 0.9
        assert (pseudo_labels[name][3::20] == expected[3::20]).all()

    with rasterio.open(data / "train/labels" / name, "r+") as raster:
        raster.write(np.full((1, 160), 1, np.uint8), 1, window=((9, 10), (0, 160)))
    apis.train(config, tmp_path / "run")
    assert len(list(tmp_path.glob("run/pseudo_labels/*"))) == 1
    assert (read_pseudo_labels(tmp_path / "run")[name][9] == 1).all()


def test_training_continues_if_the_encoder_cannot_be_fetched(
    tmp_path, data, small_probe, monkeypatch
):
    def refuse_download(name, **options):
        raise DownloadError("There is no connection.")

    monkeypatch.setattr(feature_probe, "create_pretrained_model", refuse_download)
    keep_scribbles(data)
    assert apis.train(write_config(data), tmp_path / "run").exists()
    log = next(tmp_path.glob("run/*/*.log")).read_text()
    assert "The labels are not propagated. There is no connection." in log


@pytest.mark.parametrize("worker_count", [0, 1])
def test_a_student_labels_unlabelled_scenes_half_way_and_resumes_exactly(
    tmp_path, data, training_artifacts, worker_count, device
):
    shutil.copytree(data / "val", data / "unlabelled", ignore=shutil.ignore_patterns("labels"))
    config = write_config(data, iters=6)
    options = {
        "load_from": str(training_artifacts.model),
        "optim_wrapper.optimizer.lr": 1e-4,
        "default_hooks.checkpoint.interval": 2,
        "default_hooks.checkpoint.max_keep_ckpts": 3,
        "train_dataloader.num_workers": worker_count,
    }
    expected = read_weights(apis.train(config, tmp_path / "run", cfg_options=options))
    pseudo_labels = read_pseudo_labels(tmp_path / "run", "unlabelled")
    assert len(pseudo_labels) == 3 and not read_pseudo_labels(tmp_path / "run")
    for name, actual in pseudo_labels.items():
        is_labelled = actual != 255
        assert 0.3 < is_labelled.mean() < 1
        assert (actual == read_raster(data / "val/labels" / name)[0])[is_labelled].mean() > 0.9
    for name in ("iter_2", "iter_4"):
        (tmp_path / name).mkdir()
        shutil.copy(tmp_path / f"run/{name}.pth", tmp_path / name)
        resumed = apis.train(config, tmp_path / name, resume=True, cfg_options=options)
        assert_same_weights(read_weights(resumed), expected, device)
    control = apis.train(config, tmp_path / "control", cfg_options=options | {"teacher": None})
    key = "decode_head.refiner.detail.weight"
    assert not torch.equal(read_weights(control)[key], expected[key])


def test_an_unlabelled_scene_needs_its_dsm(data):
    shutil.copytree(data / "val", data / "unlabelled", ignore=shutil.ignore_patterns("labels"))
    shutil.rmtree(data / "unlabelled/dsm")
    with pytest.raises(InputError, match=r"unlabelled/images/\S+ has no DSM"):
        write_config(data)


def test_a_teacher_labels_a_directory_without_labels_as_it_maps(
    tmp_path, data, training_artifacts, monkeypatch
):
    shutil.rmtree(data / "train")
    shutil.rmtree((data / "val").rename(data / "unlabelled") / "labels")
    with pytest.raises(InputError, match="has only unlabelled images"):
        write_config(data)
    monkeypatch.setattr(ModelTeacher, "match_colours", lambda *arguments: None)
    apis.train(write_config(data, teacher=training_artifacts.model), tmp_path / "run")
    apis.predict(training_artifacts.model, data / "unlabelled/images", tmp_path / "maps")
    pseudo_labels = read_pseudo_labels(tmp_path / "run", "unlabelled")
    assert len(pseudo_labels) == 3
    for name, actual in pseudo_labels.items():
        assert (actual == read_raster(tmp_path / "maps" / name)).mean() > 0.999


def test_a_teacher_undoes_the_haze_of_an_unlabelled_survey(tmp_path, data, training_artifacts):
    shutil.copytree(data / "val", data / "unlabelled", ignore=shutil.ignore_patterns("labels"))
    for path in data.glob("unlabelled/images/*.tif"):
        with rasterio.open(path, "r+") as raster:
            raster.write((raster.read() * 0.35 + 70).astype(np.uint8))
    apis.train(write_config(data, teacher=training_artifacts.model), tmp_path / "run")
    apis.predict(training_artifacts.model, data / "unlabelled/images", tmp_path / "maps")
    matched_accuracy, plain_accuracy = np.mean(
        [
            [
                (labels == read_raster(data / "val/labels" / name)).mean()
                for labels in (pseudo_labels, read_raster(tmp_path / "maps" / name))
            ]
            for name, pseudo_labels in read_pseudo_labels(tmp_path / "run", "unlabelled").items()
        ],
        axis=0,
    )
    assert matched_accuracy > plain_accuracy + 0.03


def test_a_teacher_must_fit_the_classes_and_the_bands(data, training_artifacts):
    table = (data / "classes.csv").read_text()
    (data / "classes.csv").write_text(table.replace("building", "house"))
    with pytest.raises(InputError, match=r"model\.pth cannot be the teacher.*\['building'\]"):
        write_config(data, teacher=training_artifacts.model)
    (data / "classes.csv").write_text(table)
    for path in data.glob("*/images/*.tif"):
        with rasterio.open(path) as raster:
            grid, pixels = {"crs": raster.crs, "transform": raster.transform}, raster.read(1)
        write_raster(path, pixels, **grid)
    with pytest.raises(InputError, match=r"model\.pth cannot be the teacher for this data"):
        write_config(data, teacher=training_artifacts.model)


def test_a_teacher_is_not_displaced_by_its_student(tmp_path, data, training_artifacts):
    (tmp_path / "run").mkdir()
    teacher = shutil.copy(training_artifacts.model, tmp_path / "run")
    with pytest.raises(InputError, match="is the teacher, and a result of an earlier run"):
        apis.train(write_config(data, teacher=teacher), tmp_path / "run")


def test_a_fine_tuned_student_resumes_exactly_on_two_ranks(
    tmp_path, data, training_artifacts, device
):
    model = training_artifacts.model
    config = write_config(data, iters=4, teacher=model, start_from=model)
    options = {"default_hooks.checkpoint.interval": 2}
    expected = train_to_completion(config, tmp_path / "whole", 2, options)
    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "whole/iter_2.pth", tmp_path / "resumed")
    actual = train_to_completion(config, tmp_path / "resumed", 2, options)
    assert read_pseudo_labels(tmp_path / "resumed")
    assert_same_weights(actual, expected, device)
