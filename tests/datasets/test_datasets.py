import shutil
from itertools import islice

import numpy as np
import pytest
from helpers import (
    ISPRS_COLOURS,
    RGB,
    colourise_label,
    erode_label,
    make_label,
    make_noise_image,
    write_data_directory,
    write_raster,
    write_vaihingen,
)

from mmseg_diff.datasets import (
    CropSampler,
    OpticalJitter,
    PotsdamSceneDataset,
    RandomDihedral,
    SceneFolderDataset,
    TarimDataset,
    UAVidDataset,
    UnlabelledDataset,
    VaihingenBuildingsDataset,
    VaihingenSceneDataset,
)
from mmseg_diff.errors import InputError

WITH_HEIGHT = dict(RGB, height="above_ground")
LEGEND = dict(classes=["a", "b", "c"])


def test_vaihingen_splits_heights_and_labels(tmp_path):
    write_vaihingen(tmp_path)
    options = dict(data_root=tmp_path, bands=dict(RGB, height="absolute"))
    train, test = (VaihingenSceneDataset(split=split, **options) for split in ("train", "test"))
    assert len(train) == 12 and len(VaihingenSceneDataset(protocol="official", **options)) == 16
    assert [scene.name[20:] for scene in test.scenes] == ["5", "15", "21", "30"]
    label = make_label((64, 80), 6, 5)
    np.testing.assert_allclose(test[0]["img"][..., 3], 8 * (label == 1), atol=1e-3)
    full = VaihingenSceneDataset(split="test", labels="full", **options)
    np.testing.assert_array_equal(full[0]["gt_seg_map"], label)
    label[::8] = 255
    np.testing.assert_array_equal(test[0]["gt_seg_map"], label)
    assert (test.get_protocol()["labels"], full.get_protocol()["labels"]) == ("eroded", "full")

    shutil.rmtree(next(tmp_path.glob("*/gts_eroded*")))
    with pytest.raises(InputError, match="lacks the eroded labels of 5, 15, 21, 30"):
        VaihingenSceneDataset(split="test", **options)


@pytest.mark.parametrize("height", ["absolute", "above_ground"])
def test_potsdam_tolerates_its_defective_files(tmp_path, height):
    label, tiles = make_label(classes=6), {"3_13": "03_13", "4_12": "04_12", "6_7": "6_7"}
    for tile, dsm_id in tiles.items():
        name, colours = f"top_potsdam_{tile}", colourise_label(label, ISPRS_COLOURS)
        write_raster(tmp_path / f"2_Ortho_RGB/{name}_RGB.tif", make_noise_image())
        dsm = (40 * (label == 1)).astype(np.uint8)[:, : 63 if tile == "3_13" else 64]
        write_raster(tmp_path / f"1_DSM/dsm_potsdam_{dsm_id}.tif", dsm + np.float32(35), False)
        normalised = tmp_path / f"1_DSM_normalisation/dsm_potsdam_{dsm_id}_normalized"
        write_raster(normalised.with_name(f"{normalised.name}_lastools.jpg"), dsm, False)
        normalised.with_name(f"{normalised.name}_ownapproach.jpg").touch()
        if tile == "4_12":
            colours = np.where(
                colours, 255 - make_noise_image() % 20, make_noise_image() % 20 + 1
            ).astype("uint8")
        if tile == "6_7":
            colours[0, label == 4] = 252
        write_raster(tmp_path / f"5_Labels_all/{name}_label.tif", colours)
        write_raster(
            tmp_path / f"5_Labels_all_noBoundary/{name}_label_noBoundary.tif", erode_label(label)
        )
    dataset = PotsdamSceneDataset(
        data_root=tmp_path, bands=dict(RGB, height=height), tiles=list(tiles)
    )
    for index in range(3):
        np.testing.assert_array_equal(dataset[index]["gt_seg_map"], label)
        np.testing.assert_allclose(dataset[index]["img"][..., 3], 40 * (label == 1), atol=2)
    assert [len(ids.split()) for ids in dataset.TILES] == [18, 6, 14]
    assert len({tile for ids in dataset.TILES for tile in ids.split()}) == 38


def test_uavid_names_are_unique_and_black_is_a_class(tmp_path):
    label = make_label(classes=8)
    for sequence in ("seq16", "seq17"):
        write_raster(
            tmp_path / "uavid_val" / sequence / "Images/000000.png", make_noise_image(), False
        )
        colours = colourise_label(label, UAVidDataset.LEGEND["palette"])
        write_raster(tmp_path / "uavid_val" / sequence / "Labels/000000.png", colours, False)
    dataset = UAVidDataset(tmp_path, RGB, "val")
    assert [dataset[index]["name"] for index in range(2)] == [
        "seq16/Labels/000000",
        "seq17/Labels/000000",
    ]
    np.testing.assert_array_equal(dataset[1]["gt_seg_map"], label)


def test_buildings_keep_their_centre(tmp_path):
    mask = np.pad(np.full((16, 16), 255, np.uint8), 24)
    for number in range(1, 169):
        write_raster(tmp_path / f"building_{number:03}.tif", make_noise_image((64, 64)), False)
        write_raster(tmp_path / f"building_mask_{number:03}.png", mask, False)
    write_raster(tmp_path / "all_buildings_mask_001.png", mask * 0, False)
    assert len(VaihingenBuildingsDataset(tmp_path, RGB, "test")) == 68
    train = VaihingenBuildingsDataset(tmp_path, RGB, window_size=32)
    assert len(train.scenes) == 100
    np.testing.assert_array_equal(train[3]["gt_seg_map"], mask[::2, ::2] // 255)


def test_tarim_and_unlabelled_directories(tmp_path):
    labels = write_data_directory(tmp_path, classes=6, splits={"train": 2, "val": 1, "test": 1})
    np.testing.assert_array_equal(
        TarimDataset(tmp_path, RGB, "test")[0]["gt_seg_map"], labels["scene 3"]
    )
    assert [scene.name for scene in UnlabelledDataset(tmp_path, RGB).scenes] == [
        "scene 0",
        "scene 1",
    ]
    assert len(UnlabelledDataset(tmp_path / "val/images", RGB).scenes) == 1


@pytest.fixture
def aligned_options(tmp_path):
    """Band 0 is 50 times, and the height twice, the class. The first columns are nodata."""
    label = make_label()
    image = np.stack([50 * label + 1, label + 9, label + 9])
    image[:, :, :6] = 0
    for split in ("train", "val"):
        write_raster(tmp_path / split / "images/a.tif", image, nodata=0)
        write_raster(tmp_path / split / "labels/a.tif", label)
        write_raster(tmp_path / split / "dsm/a.tif", 2 * label)
    return dict(data_root=tmp_path, bands=WITH_HEIGHT, legend=LEGEND)


@pytest.mark.parametrize("window_size", [32, 56, (24, 40)])
def test_dihedral_transforms_keep_image_height_and_label_aligned(aligned_options, window_size):
    dataset = SceneFolderDataset(
        **aligned_options, window_size=window_size, pipeline=[RandomDihedral()]
    )
    for index in range(24):
        image, label = dataset[index]["img"], dataset[index]["gt_seg_map"]
        valid = label != 255
        assert label.shape == tuple(dataset.window)
        np.testing.assert_array_equal(valid, ~np.isnan(image[..., 0]))
        np.testing.assert_array_equal(
            image[valid][:, [0, 3]], label[valid, None] * [50, 2] + [1, 0]
        )
    assert len({dataset[index]["gt_seg_map"].tobytes() for index in range(24)}) > 15


def test_magnified_crops_stay_aligned(aligned_options):
    dataset = SceneFolderDataset(**aligned_options, window_size=32, scale_range=(0.7, 1.5))
    for index in range(12):
        height, label = dataset[index]["img"][..., 3], dataset[index]["gt_seg_map"]
        assert (
            label.shape == (32, 32) and (np.round(height / 2) == label)[label != 255].mean() > 0.8
        )
        assert (height[label != 255] % 2).any()  # Only resampling gives other heights than 0, 2, 4.


def test_jitter_changes_only_optical_bands(aligned_options):
    original = SceneFolderDataset(**aligned_options, window_size=48)[5]["img"]
    jittered = SceneFolderDataset(
        **aligned_options, window_size=48, pipeline=[OpticalJitter(saturation=0.3)]
    )[5]["img"]
    np.testing.assert_array_equal(jittered[..., 3], original[..., 3])
    np.testing.assert_array_equal(np.isnan(jittered), np.isnan(original))
    assert 0 < np.nanmax(np.abs(jittered - original)) < 60


def test_crops_are_resampled_until_they_contain_a_label(aligned_options):
    label = np.full((48, 64), 255, np.uint8)
    label[20:26, 30:36] = [0, 1] * 3
    write_raster(aligned_options["data_root"] / "train/labels/a.tif", label)
    dataset = SceneFolderDataset(**aligned_options, window_size=16)
    assert all((dataset[index]["gt_seg_map"] < 2).any() for index in range(20))


def test_ranks_partition_one_sequence_of_crop_ids_and_can_skip():
    expected_ids, samplers = (
        list(islice(CropSampler([], 3), 12)),
        [CropSampler([], 3), CropSampler([], 3)],
    )
    for rank, sampler in enumerate(samplers):
        sampler.rank, sampler.world_size = rank, 2
        sampler.skip(2)
        assert list(islice(sampler, 4)) == expected_ids[4 + rank :: 2]
    assert not set(expected_ids) & set(islice(CropSampler([], 4), 12))


@pytest.mark.parametrize("size", [32, (33, 47)])
def test_a_mosaic_is_aligned_and_deterministic(tmp_path, size):
    for split, seed in (("train", 0), ("val", 1)):
        label = make_label(seed=seed)
        write_raster(tmp_path / split / "images/a.tif", np.stack([50 + 50 * label] * 3))
        write_raster(tmp_path / split / "labels/a.tif", label)
    pipeline = [dict(type="mmseg.RandomDihedral"), dict(type="mmseg.PackScene")]
    options = dict(legend=LEGEND, window_size=size, pipeline=pipeline, mosaic=True)
    dataset = SceneFolderDataset(tmp_path, RGB, **options)
    pixels, label = dataset[5]["inputs"], dataset[5]["data_samples"].gt_sem_seg.data
    assert pixels.shape[1:] == tuple(dataset.window) and (pixels == 50 + 50 * label).all()
    assert not (pixels[:, :16, :16] == pixels[:, 16:32, 16:32]).all()
    assert not (pixels == dataset[6]["inputs"]).all() and (pixels == dataset[5]["inputs"]).all()
