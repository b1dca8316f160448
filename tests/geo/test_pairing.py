"""The listing of a directory, and the pairing of images with labels and heights."""

import unicodedata

import numpy as np
import pytest
from helpers import GRID, make_label, make_noise_image, write_data_directory, write_raster
from rasterio import Affine

from mmseg_diff.errors import FileError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.survey.layout import scan_scenes
from mmseg_diff.geo.survey.listing import list_files
from mmseg_diff.geo.survey.pairing import describe_unpaired_heights, find_height_file

BANDS = Bands([110] * 3, [55] * 3, height="absolute")


@pytest.fixture(autouse=True)
def temporary_cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def write_tile(path, values, left=0, top=0, **profile):
    transform = GRID["transform"] * Affine.translation(left, top)
    return write_raster(path, values, transform=transform, **profile)


def test_links_are_followed_without_loops_or_duplicates(tmp_path):
    images = tmp_path / "images"
    for path in (images / "real/a.tif", tmp_path / "other/b.tif", tmp_path / "labels/c.tif"):
        write_raster(path, make_noise_image())
    links = {"alias": "real", "first": "../other", "second": "../other", "real/up": "../.."}
    for name, target in links.items():
        (images / name).symlink_to(target)
    assert list(list_files(images)) == ["first/b", "real/a"]


def test_every_skipped_file_is_named_once_except_sidecars(tmp_path):
    write_data_directory(tmp_path, splits={"": 2})
    preview = write_raster(tmp_path / "images/scene 0.jpg", make_noise_image((12, 16)), False)
    orphans = [
        write_tile(tmp_path / kind / "far.tif", make_label(), 999) for kind in ("labels", "dsm")
    ]
    write_raster(tmp_path / "dsm/scene 0.tif", make_label())
    unknown_paths = [tmp_path / "images/b.ecw", tmp_path / "labels/b.json"]
    for path in (*unknown_paths, tmp_path / "images/scene 0.tfw"):
        path.touch()
    (tmp_path / "valid").mkdir()
    scenes, notes = scan_scenes(tmp_path, "train")
    assert [scene.image.name for scene in scenes] == ["scene 0.tif", "scene 1.tif"]
    assert scenes[1].dsm is None  # It has the georeference of scene 0, but not its DSM.
    images = {scene.name: scene.image for scene in scenes}
    (note,) = describe_unpaired_heights(images, None, "dsm")
    assert note in notes and "dsm/far.tif" in note
    skipped_paths = [note.removeprefix("Skipped ").partition(", as")[0] for note in notes]
    expected = [preview, *orphans, *unknown_paths, tmp_path / "valid"]
    assert sorted(skipped_paths) == sorted(map(str, expected))


@pytest.mark.parametrize(
    "image, label, dsm",
    [
        ("P1_{}", "P1_{}_instance_color_RGB", "P1_{}_nDSM"),
        ("IMG_{}", "MSK_{}", "dsm-{}"),
        ("image{}", "mask{}", "dsm{}"),
        ("a/{}_sat", "a/{}_mask", "a/{}"),
        ("é{}", *[unicodedata.normalize("NFD", "é{}")] * 2),
    ],
)
def test_names_pair_despite_affixes_and_normal_forms(tmp_path, image, label, dsm):
    patterns = {"images": image, "labels": label, "dsm": dsm}
    expected = [
        tuple(
            write_raster(tmp_path / kind / f"{pattern.format(number)}.png", make_label(), False)
            for kind, pattern in patterns.items()
        )
        for number in (1, 11)
    ]
    scenes, notes = scan_scenes(tmp_path, "train")
    assert {(s.image, s.label, s.dsm) for s in scenes} == set(expected) and not notes


def test_height_tiles_and_one_label_raster_are_paired_by_extent(tmp_path):
    heights = 250 + np.random.default_rng(0).random((48, 192), np.float32)
    labels = make_label((48, 192))
    write_tile(tmp_path / "train/labels/survey.tif", labels)
    terrain = write_tile(tmp_path / "dtm/terrain.tif", heights - 1)
    for left, right in ((0, 64), (64, 100), (100, 192)):
        write_tile(tmp_path / f"train/dsm/x{left}.tif", heights[:, left:right], left, nodata=-9999)
    for left in (0, 64, 128):
        write_tile(tmp_path / f"train/images/{left:03}.tif", make_noise_image(), left)
    area = tmp_path / "labelled_area.gpkg"
    area.touch()
    scenes, notes = scan_scenes(tmp_path, "train")
    assert len(scenes) == 3 and not notes
    area.unlink()
    for scene, other in zip(scenes, scan_scenes(tmp_path, "train")[0], strict=True):
        assert (scene.dtm, scene.labelled_area, scene.shared_label) == (terrain, area, True)
        assert find_height_file(scene.image, scene.name, None) == scene.dsm
        reader, columns = SceneReader(other, BANDS, Legend("abc")), np.arange(64) + int(scene.name)
        np.testing.assert_allclose(
            reader.dsm.surface.read(reader.region), heights[:, columns], atol=1e-4
        )
        np.testing.assert_array_equal(reader.labels.read(reader.region), labels[:, columns])


def test_two_dsms_of_one_extent_are_refused_only_if_heights_are_used(tmp_path):
    write_data_directory(tmp_path, splits={"": 1})
    for year in (2019, 2024):
        write_raster(tmp_path / f"dsm/{year}.tif", make_label())
    assert scan_scenes(tmp_path, "train", uses_heights=False)[0][0].dsm is None
    with pytest.raises(FileError, match=r"2019.tif and .*2024.tif both cover"):
        scan_scenes(tmp_path, "train")
