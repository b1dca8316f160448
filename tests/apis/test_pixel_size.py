"""Imagery of another pixel size than the model's, through every interface."""

from math import cos, radians

import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import GRID, RGB, make_label, read_raster, write_raster
from mmseg.apis import inference_model, init_model

from mmseg_diff import apis
from mmseg_diff.datasets import SceneFolderDataset
from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.scale import measure_magnification

METRES_PER_DEGREE = 111_195


@pytest.mark.parametrize(
    "crs, transform, expected",
    [
        ("EPSG:32632", GRID["transform"] * Affine.scale(1.08), None),
        ("EPSG:32632", GRID["transform"] * Affine.scale(0.7), (0.7, 0.7)),
        ("EPSG:32632", GRID["transform"] * Affine.rotation(30) * Affine.scale(2, 0.5), (0.5, 2)),
        ("EPSG:3857", Affine(0.5, 0, 0, 0, -0.5, 8_399_738), (0.5, 0.5)),  # At 60 degrees north.
        (
            "EPSG:4326",
            Affine.translation(9, 50) * Affine.scale(1 / METRES_PER_DEGREE),
            (2, 2 * cos(radians(50))),
        ),
        (None, GRID["transform"] * Affine.scale(4), None),
    ],
)
def test_the_magnification_follows_ground_distances(tmp_path, crs, transform, expected):
    path = write_raster(tmp_path / "a.tif", make_label(), crs=crs, transform=transform)
    with rasterio.open(path) as raster:
        assert measure_magnification(raster, 0.5) == (expected and pytest.approx(expected, 0.01))
        assert measure_magnification(raster, None) is None


@pytest.mark.parametrize("pixel_metres", [0.005, 100])
def test_absurd_factors_are_refused(tmp_path, pixel_metres):
    with (
        rasterio.open(write_raster(tmp_path / "a.tif", make_label())) as raster,
        pytest.raises(FileError, match=rf"0\.5 x 0\.5 m.* {pixel_metres} m.*--native-pixels"),
    ):
        measure_magnification(raster, pixel_metres)


def copy_scene(source, target, repeats=(1, 1), step=1):
    """Copy one validation scene with each pixel repeated or subsampled, and return its image."""
    name = min((source / "val/images").glob("*.tif")).name
    for kind in ("labels", "dsm", "images"):
        with rasterio.open(source / "val" / kind / name) as raster:
            values = raster.read()[:, step // 2 :: step, step // 2 :: step]
            transform = raster.transform * Affine.scale(step / repeats[1], step / repeats[0])
            values = values.repeat(repeats[0], 1).repeat(repeats[1], 2)
            path = target / "val" / kind / name
            write_raster(path, values, crs=raster.crs, transform=transform)
    return path


@pytest.mark.parametrize("repeats", [(3, 3), (1, 3)])
def test_finer_pixels_give_the_probabilities_of_the_training_scale(
    training_artifacts, tmp_path, repeats
):
    for name, factors in (("twin", (1, 1)), ("fine", repeats)):
        image = copy_scene(training_artifacts.data, tmp_path / name, factors)
        paths = tmp_path / f"{name}_map.tif", tmp_path / f"{name}.tif"
        apis.predict(training_artifacts.model, image, paths[0], probabilities=paths[1])
    actual = read_raster(tmp_path / "fine.tif")[:, repeats[0] // 2 :: repeats[0], 1::3]
    assert np.abs(actual - read_raster(tmp_path / "twin.tif")).mean() < 0.004


@pytest.mark.parametrize("options", [dict(repeats=(3, 2)), dict(step=2)])
def test_all_interfaces_give_one_map_with_the_exact_nodata(training_artifacts, tmp_path, options):
    data, config, model = training_artifacts
    image = copy_scene(data, tmp_path / "data", **options)
    with rasterio.open(image, "r+") as raster:
        is_valid = np.tri(*raster.shape, 40, dtype=bool)
        is_valid[30, 7], is_valid[1, -2] = False, True
        raster.write_mask(is_valid)
    apis.predict(model, image, tmp_path / "map.tif")
    expected = read_raster(tmp_path / "map.tif")[0]
    np.testing.assert_array_equal(expected != 255, is_valid)

    overrides = {"data_root": str(tmp_path / "data")}
    apis.test(config, model, tmp_path / "run", out=tmp_path / "maps", cfg_options=overrides)
    tested = read_raster(tmp_path / "maps" / f"{image.stem}.png")[0]
    inferred = inference_model(init_model(str(config), str(model), "cpu"), str(image))
    for actual in (tested, inferred.pred_sem_seg.data[0].numpy()):
        assert (actual == expected)[is_valid].mean() > 0.99


def test_crops_have_one_scale_and_scenes_are_drawn_by_ground_area(tmp_path):
    for index, (name, repeats) in enumerate({"coarse": 1, "exact": 2, "fine": 6}.items()):
        checks = (np.indices((48, 48)) // 4).sum(0).astype(np.uint8) % 2
        label = checks.repeat(repeats, 0).repeat(repeats, 1)
        transform = GRID["transform"] * Affine.translation(500 * index, 0)
        transform *= Affine.scale(2 / repeats)
        write_raster(tmp_path / f"train/labels/{name}.tif", label, transform=transform)
        image = np.stack([100 * label + 50] * 3)
        write_raster(tmp_path / f"train/images/{name}.tif", image, transform=transform)
    bands, legend = dict(RGB, pixel_metres=0.5), dict(classes=["a", "b"])
    dataset = SceneFolderDataset(data_root=tmp_path, bands=bands, legend=legend, window_size=32)
    crops = [dataset[index] for index in range(90)]
    for crop in crops:
        label = crop["gt_seg_map"]
        assert (label[8:] != label[:-8]).all() and (label[:, 8:] != label[:, :-8]).all()
        assert ((crop["img"][..., 0] > 100) == label).mean() > 0.98
    for name in ("coarse", "exact", "fine"):
        assert 18 < sum(crop["name"] == name for crop in crops) < 42
