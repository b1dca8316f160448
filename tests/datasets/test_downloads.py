"""Benchmark files are found by name, however the archives were unpacked."""

import shutil
from zipfile import ZipFile

import numpy as np
import pytest
from helpers import (
    ISPRS_COLOURS,
    RGB,
    colourise_label,
    erode_label,
    make_label,
    make_noise_image,
    write_raster,
)

from mmseg_diff.datasets import (
    PotsdamSceneDataset,
    UAVidDataset,
    VaihingenBuildingsDataset,
    VaihingenSceneDataset,
)
from mmseg_diff.datasets.download import Download
from mmseg_diff.errors import InputError

LABEL = make_label(classes=6)
COLOURS = colourise_label(LABEL, ISPRS_COLOURS)
OTHER_COLOURS = colourise_label(make_label(classes=6, seed=1), ISPRS_COLOURS)
AREA = "top_mosaic_09cm_area1"


def load_vaihingen(root, **options):
    return VaihingenSceneDataset(data_root=root, bands=RGB, tiles=[1], **options)


def write_uavid_frame(sequence_directory, seed=0, kinds=("Images", "Labels"), suffix="png"):
    label = make_label(classes=8, seed=seed)
    rasters = make_noise_image(seed=seed), colourise_label(label, UAVidDataset.LEGEND["palette"])
    for kind, raster in zip(kinds, rasters, strict=False):
        write_raster(sequence_directory / kind / f"000000.{suffix}", raster, False)
    return label


def write_buildings(directory, mask, **profile):
    image_path = write_raster(
        directory / "building_101.png", make_noise_image(mask.shape[-2:]), False
    )
    mask_path = write_raster(directory / "Building_Mask_101.TIF", mask, False, **profile)
    for number in range(102, 169):
        shutil.copy(image_path, directory / f"building_{number}.png")
        shutil.copy(mask_path, directory / f"Building_Mask_{number}.TIF")


def test_the_search_follows_symlinks_without_cycles_and_skips_hidden_files(tmp_path):
    root, storage = tmp_path / "root", tmp_path / "storage"
    names = ["root/a/b/c/d/e/f/X_01.TIF", "storage/x_2.tif", "x_3.tif", "root/__MACOSX/x_4.tif"]
    for name in (*names, "root/._x_5.tif", "root/.Trash/x_6.tif"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (root / "link").symlink_to(storage)
    (storage / "cycle").symlink_to(root)
    (root / "parent").symlink_to(tmp_path)
    (root / "x_7.tif").symlink_to(root / "x_7.tif")
    assert Download(root).find_files(r".*x_(\d+)\.tif") == {
        "1": [tmp_path / names[0]],
        "2": [root / "link/x_2.tif"],
    }


@pytest.mark.parametrize(
    ("image_directory", "label_directory"),
    [("top", ""), ("", "labels"), ("b/images", "a/masks"), ("a/b/c/d/e/TOP", "top/flat")],
)
def test_vaihingen_labels_are_identified_by_content(tmp_path, image_directory, label_directory):
    image = write_raster(tmp_path / image_directory / f"{AREA}.tif", COLOURS // 2 + 40)
    write_raster(tmp_path / label_directory / f"{AREA.upper()}.TIF", COLOURS, False)
    write_raster(tmp_path / label_directory / f"{AREA}_noBoundary.tif", erode_label(LABEL), False)
    dataset = load_vaihingen(tmp_path)
    assert dataset.scenes[0].image == image
    np.testing.assert_array_equal(dataset[0]["gt_seg_map"], LABEL)
    assert (load_vaihingen(tmp_path, split="test")[0]["gt_seg_map"][::8] == 255).all()


def test_copies_must_be_equal_unless_one_is_in_the_archives_directory(tmp_path):
    write_raster(tmp_path / f"top/{AREA}.tif", make_noise_image())
    write_raster(tmp_path / f"a/{AREA}.tif", COLOURS, False)
    write_raster(tmp_path / f"b/{AREA}.tif", COLOURS, compress="lzw")
    np.testing.assert_array_equal(load_vaihingen(tmp_path)[0]["gt_seg_map"], LABEL)
    write_raster(tmp_path / f"c/{AREA}.tif", OTHER_COLOURS)
    with pytest.raises(InputError, match=rf"a/{AREA}.tif and .*c/{AREA}.tif .* pixels differ"):
        load_vaihingen(tmp_path)
    expected = write_raster(tmp_path / f"gts_for_participants/{AREA}.tif", COLOURS)
    assert load_vaihingen(tmp_path).scenes[0].label == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"top": COLOURS}, "has overwritten the image"),
        ({"top": COLOURS, "gts_for_participants": COLOURS}, "has overwritten the image"),
        ({"": COLOURS}, "lacks the images of 1"),
        ({"": make_noise_image()}, "lacks the labels of 1"),
        ({"top": make_noise_image(), "eroded": erode_label(LABEL)}, "lacks the labels of 1"),
    ],
)
def test_vaihingen_never_substitutes_one_kind_of_file_for_another(tmp_path, files, message):
    for directory, raster in files.items():
        write_raster(tmp_path / directory / f"{AREA}.tif", raster)
    with pytest.raises(InputError, match=message):
        load_vaihingen(tmp_path)


@pytest.mark.parametrize(
    ("participants", "complete"),
    [("x/5_labels_for_participants", ""), ("", "5_Labels_all"), ("b", "a")],
)
def test_potsdam_prefers_the_participants_labels(tmp_path, participants, complete):
    defective = COLOURS.copy()
    defective[0, LABEL == 4] = 252
    write_raster(tmp_path / "Potsdam/top_potsdam_6_7_RGB.tif", make_noise_image())
    write_raster(tmp_path / "Potsdam/top_potsdam_6_7_RGBIR.tif", make_noise_image(bands=4))
    dsm = write_raster(tmp_path / "dsm_potsdam_06_07_normalized_lastools.jpg", LABEL, False)
    write_raster(tmp_path / complete / "top_potsdam_6_7_label.tif", defective)
    expected = write_raster(tmp_path / participants / "top_potsdam_6_7_label.tif", COLOURS)
    bands = dict(RGB, height="above_ground")
    (scene,) = PotsdamSceneDataset(data_root=tmp_path, bands=bands, tiles=["6_7"]).scenes
    assert (scene.label, scene.dsm) == (expected, dsm)


@pytest.mark.parametrize(
    "dataset_class",
    [VaihingenSceneDataset, PotsdamSceneDataset, UAVidDataset, VaihingenBuildingsDataset],
)
def test_the_error_for_missing_files_names_the_archives(tmp_path, dataset_class):
    (tmp_path / "sub").mkdir()
    names = ["1_DSM.rar", "sub/a.tar.gz", "sub/b.7Z", "truncated.zip"]
    for name in (*names, "._c.zip"):
        (tmp_path / name).touch()
    with ZipFile(tmp_path / "outer.zip", "w") as archive:
        archive.writestr("download/inner.zip", b"")
    with pytest.raises(InputError) as error:
        dataset_class(data_root=tmp_path, bands=RGB)
    assert all(name in str(error.value) for name in (*names, "outer.zip", "download/inner.zip"))
    assert "._c.zip" not in str(error.value)


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("release/uavid_train/seq16", "release/UAVid_Val/SEQ1"),
        ("train/seq16", "valid/seq1"),
        ("test/release/seq31", "seq36"),
    ],
)
def test_uavid_splits_come_from_directories_or_sequence_numbers(tmp_path, train, val):
    write_uavid_frame(tmp_path / train)
    label = write_uavid_frame(tmp_path / val, 1, ("images", "LABELS"), "PNG")
    dataset = UAVidDataset(tmp_path, RGB, "val")
    assert [scene.name for scene in dataset.scenes] == [
        f"{(tmp_path / val).name.lower()}/Labels/000000"
    ]
    np.testing.assert_array_equal(dataset[0]["gt_seg_map"], label)
    assert len(UAVidDataset(tmp_path, RGB, "train")) == 1


def test_uavid_copies_count_once_and_missing_labels_are_listed(tmp_path):
    for copy in ("a", "b"):
        write_uavid_frame(tmp_path / copy / "uavid_val/seq16")
    assert len(UAVidDataset(tmp_path, RGB, "val")) == 1
    write_uavid_frame(tmp_path / "c/uavid_val/seq16", seed=1)
    with pytest.raises(InputError, match="pixels differ"):
        UAVidDataset(tmp_path, RGB, "val")
    label = write_uavid_frame(tmp_path / "uavid_val/seq16", seed=2)
    np.testing.assert_array_equal(UAVidDataset(tmp_path, RGB, "val")[0]["gt_seg_map"], label)
    write_uavid_frame(tmp_path / "uavid_val/seq17", kinds=["Images"])
    with pytest.raises(InputError, match=r"seq17/Images/000000\.png"):
        UAVidDataset(tmp_path, RGB, "val")


@pytest.mark.parametrize(
    ("value", "band_count", "profile"), [(1, 1, {}), (1, 3, {}), (255, 3, {}), (1, 1, {"nbits": 1})]
)
def test_building_masks_are_zero_and_one_or_zero_and_255(tmp_path, value, band_count, profile):
    label = make_label((16, 16), classes=2)
    write_buildings(tmp_path / "a/buildings", np.stack([label * value] * band_count), **profile)
    dataset = VaihingenBuildingsDataset(tmp_path, RGB, "test")
    np.testing.assert_array_equal(dataset[67]["gt_seg_map"], label)


def test_mixed_building_masks_are_refused(tmp_path):
    label = make_label((16, 16), classes=2)
    write_buildings(tmp_path, label)
    write_raster(tmp_path / "Building_Mask_150.TIF", label * 255, False)
    with pytest.raises(InputError, match=r"101.TIF marks the building with 1, and .*150.TIF"):
        VaihingenBuildingsDataset(tmp_path, RGB, "test")
