"""The split that init chooses, leaks between splits, and the files that check may write."""

import gc
import os
import resource
import shutil
from itertools import product, starmap

import numpy as np
import pytest
from helpers import GRID, RGB, make_label, make_noise_image, write_data_directory, write_raster
from rasterio import Affine
from rasterio.env import get_gdal_config, set_gdal_config

from mmseg_diff import apis
from mmseg_diff.datasets.base import build_unchecked_dataset
from mmseg_diff.datasets.folder import SceneFolderDataset
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.errors import FileError


def write_scene(root, name, label, image=None, left=0, top=0):
    transform = GRID["transform"] * Affine.translation(left, top)
    image = make_noise_image(label.shape, seed=[*name.encode()]) if image is None else image
    write_raster(root / f"images/{name}.tif", image, transform=transform)
    write_raster(root / f"labels/{name}.tif", label, transform=transform)


def build_datasets(config):
    cfg = load_config(config)
    return [build_unchecked_dataset(cfg[f"{s}_dataloader"].dataset) for s in ("train", "val")]


def read_labels(dataset):
    readers = [dataset.readers[scene] for scene in dataset.scenes]
    labels = np.concatenate([reader.labels.read(reader.region) for reader in readers], axis=None)
    return labels[labels != 255]


def list_pixels(dataset):
    return {
        (scene.name, *position)
        for scene in dataset.scenes
        for position in product(*starmap(range, dataset.readers[scene].region.toranges()))
    }


@pytest.mark.parametrize("columns", [slice(0, 24), slice(54, 64)])
def test_sparse_labels_are_on_both_sides(tmp_path, columns):
    label = np.full((48, 64), 255, np.uint8)
    label[:, columns] = make_label()[:, columns]
    write_scene(tmp_path, "a", label)
    train, val = map(read_labels, build_datasets(apis.init(tmp_path, tmp_path / "c.py")))
    assert set(train) == {0, 1, 2} and train.size + val.size == (label != 255).sum()
    assert 0.1 < val.size / (train.size + val.size) < 0.3


def test_check_refuses_validation_without_labels(tmp_path):
    write_data_directory(tmp_path)
    config = apis.init(tmp_path, tmp_path / "c.py")
    write_raster(tmp_path / "val/labels/scene 2.tif", np.full((48, 64), 255, np.uint8))
    (problem,) = apis.check(config, tmp_path / "sheet.png").findings.problems
    assert problem.startswith("val has no labelled pixel")


@pytest.mark.parametrize("names", ["c", "abcde"])
def test_a_rare_class_trains(tmp_path, names):
    for name in names:  # By its name alone, c would be held out.
        label = make_label(classes=2, seed=ord(name))
        label[:4, -4:] = 2 if name == "c" else 0
        write_scene(tmp_path, name, label)
    train, val = map(read_labels, build_datasets(apis.init(tmp_path, tmp_path / "c.py")))
    assert (train == 2).sum() == 16 and val.size > 500


def test_new_scenes_never_move_trained_pixels_into_validation(tmp_path):
    root, trained_pixels, configs = tmp_path / "data", set(), []
    for count in (3, 5, 15):
        write_data_directory(root, splits={"": count})
        configs.append(apis.init(root, tmp_path / f"{count}.py"))
        train, val = build_datasets(configs[-1])
        assert trained_pixels <= list_pixels(train) and not list_pixels(train) & list_pixels(val)
        trained_pixels = list_pixels(train)
    assert sum(scene.region is None for scene in val.scenes) == 3
    first_val = build_datasets(configs[0])[1]
    assert [scene.region.width for scene in first_val.scenes] == [12] * 3
    (root / ".holdout-init.json").unlink()  # A read-only directory has no record.
    apis.init(root, configs[0], overwrite=True)
    assert build_datasets(configs[0])[1].scenes == first_val.scenes


def test_a_config_without_holdout_keeps_its_split_after_training(tmp_path):
    options = dict(data_root=tmp_path, bands=RGB, legend=dict(classes=[*"abc"]))
    write_data_directory(tmp_path, splits={"": 4})
    SceneFolderDataset(**options)
    expected = SceneFolderDataset(**options, split="val").scenes
    write_data_directory(tmp_path, splits={"": 10})
    assert SceneFolderDataset(**options, split="val").scenes == expected


def test_overlapping_tiles_are_split_along_a_line_on_the_ground(tmp_path):
    image, label = make_noise_image((48, 224)), make_label((48, 224))
    for left in range(0, 192, 32):
        columns = slice(left, left + 64)
        write_scene(tmp_path, str(left), label[:, columns], image[..., columns], left)
    train, val = (
        {(row, int(name) + column) for name, row, column in list_pixels(dataset)}
        for dataset in build_datasets(apis.init(tmp_path, tmp_path / "c.py"))
    )
    assert not train & val and len(train | val) == label.size and 0.1 < len(val) / label.size < 0.3


@pytest.mark.parametrize(
    "variant, relation",
    [
        ("link", "is the same file as"),
        ("copy", "is a copy of"),
        ("overlap", "shares 768 labelled px"),
        ("other date", "shares 3,072 labelled px"),
        ("unlabelled overlap", None),
        ("adjacent", None),
        ("placeholder georeference", None),
    ],
)
def test_validation_ground_that_trains_is_refused(tmp_path, variant, relation, caplog):
    write_data_directory(tmp_path, splits={"train": 1, "val": 1})
    config = apis.init(tmp_path, tmp_path / "c.py")
    source, target = tmp_path / "train/images/scene 0.tif", tmp_path / "val/images/scene 1.tif"
    label = make_label(seed=1)
    if variant in ("link", "copy"):
        target.unlink()
        (os.symlink if variant == "link" else shutil.copy)(source, target)
    elif variant == "other date":
        write_raster(target, make_noise_image() // 2 + make_noise_image(seed=5) // 4)
    elif variant != "placeholder georeference":
        if variant == "unlabelled overlap":
            label[:, :16] = 255
        write_scene(tmp_path / "val", "scene 1", label, left=64 if variant == "adjacent" else 48)
    problems = apis.check(config, tmp_path / "sheet.png").findings.problems
    assert len(problems) == bool(relation)
    if relation:
        assert f"{target} is scored, but {relation}" in problems[0] and str(source) in problems[0]
        apis.init(tmp_path, tmp_path / "d.py")
        assert relation in caplog.text


def test_check_replaces_only_its_own_sheet(tmp_path):
    write_data_directory(
        tmp_path, lambda path, label: write_raster(path.with_suffix(".png"), label)
    )
    config, sheet = apis.init(tmp_path, tmp_path / "c.py"), tmp_path / "sheet.png"
    (tmp_path / "link.png").hardlink_to(tmp_path / "val/labels/scene 2.png")
    for name, reason in [("link.png", "is the input"), ("val/labels/new.png", "holds the inputs")]:
        with pytest.raises(FileError, match=reason):
            apis.check(config, tmp_path / name, overwrite=True)
    write_raster(sheet, make_noise_image(), False)
    with pytest.raises(FileError, match="--overwrite"):
        apis.check(config, sheet)
    apis.check(config, sheet, overwrite=True)
    assert apis.check(config, sheet).sheet == sheet


def test_readers_close_their_files_and_the_block_cache_is_capped(tmp_path, monkeypatch):
    for name in write_data_directory(tmp_path, splits={"val": 40}):
        write_raster(tmp_path / f"val/dsm/{name}.tif", 250 + make_label().astype("float32"))
    monkeypatch.delenv("GDAL_CACHEMAX", raising=False)
    limits, cache_bytes = (
        resource.getrlimit(resource.RLIMIT_NOFILE),
        get_gdal_config("GDAL_CACHEMAX"),
    )
    gc.collect()
    gc.disable()  # A reference cycle must not keep a reader's files open.
    set_gdal_config("GDAL_CACHEMAX", 1 << 30)
    file_limit = len(os.listdir("/dev/fd")) + 64
    resource.setrlimit(resource.RLIMIT_NOFILE, (file_limit, limits[1]))
    try:
        dataset = SceneFolderDataset(
            tmp_path,
            dict(RGB, height="absolute"),
            "val",
            dict(classes=[*"abc"]),
            pipeline=[lambda results: get_gdal_config("GDAL_CACHEMAX")],
        )
        assert list(dataset) == [384 << 20] * 40
        assert get_gdal_config("GDAL_CACHEMAX") == 1 << 30
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        set_gdal_config("GDAL_CACHEMAX", cache_bytes)
        gc.enable()
