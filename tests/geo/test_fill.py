import numpy as np
import pytest
from helpers import write_raster
from rasterio.windows import Window
from scipy import ndimage

from mmseg_diff.geo.image import ImageReader
from mmseg_diff.geo.raster.windows import get_full_window


def make_ground(shape=(200, 200), band_count=3):
    return np.random.default_rng(0).integers(60, 200, (band_count, *shape), np.uint8)


def make_collar(size=200):
    rows, columns = np.indices((size, size))
    return abs(rows - columns) >= size // 2


def read_nodata_mask(path):
    """Return the whole mask, after checking that a window gives the same part of it."""
    reader = ImageReader(path)
    mask = np.isnan(reader.read(get_full_window(reader.raster.shape))[0])
    window = Window(105, 13, 61, 47)
    np.testing.assert_array_equal(
        np.isnan(ImageReader(path).read(window)[0]), mask[window.toslices()]
    )
    return mask


@pytest.mark.parametrize(
    "dtype, divisor, value",
    [("uint8", 1, 255), ("uint8", 1, 0), ("uint16", 1, 65535), ("int16", 1, 0), ("f4", 255, 1)],
)
def test_a_collar_is_nodata_and_patches_of_its_value_are_not(tmp_path, dtype, divisor, value):
    values, collar = (make_ground() / divisor).astype(dtype), make_collar()
    values[:, collar] = values[:, 80:120, 80:120] = values[:, :20, 30:55] = value
    np.testing.assert_array_equal(
        read_nodata_mask(write_raster(tmp_path / "a.tif", values)), collar
    )


def test_fill_is_traced_through_inner_blocks(tmp_path):
    values, fill = make_ground((1100, 1100), 1), np.zeros((1100, 1100), bool)
    fill[-3:] = fill[600:, 700:705] = fill[600:603, 300:700] = fill[200:600, 300] = True
    values[:, fill] = values[:, 500:530, 500:530] = 0
    np.testing.assert_array_equal(read_nodata_mask(write_raster(tmp_path / "a.tif", values)), fill)


@pytest.mark.parametrize(
    "name, value, profile",
    [
        ("a.jpg", 255, {}),
        ("a.jpg", 0, {}),
        ("a.tif", 0, {"compress": "jpeg", "photometric": "ycbcr", "nodata": 0}),
    ],
)
def test_jpeg_artefacts_in_a_collar_are_nodata(tmp_path, name, value, profile):
    collar = make_collar()
    values = np.where(collar, np.uint8(value), ndimage.uniform_filter(make_ground(), (1, 3, 3)))
    mask = read_nodata_mask(write_raster(tmp_path / name, values, False, **profile))
    assert (mask != collar).sum() < collar.sum() / 100


@pytest.mark.parametrize("kind", ["calm water", "overexposed sky", "masked"])
def test_ground_that_reaches_the_fill_value_is_valid(tmp_path, kind):
    values, options = make_ground(band_count=1 if kind == "calm water" else 3), {}
    if kind == "calm water":
        values[:, :100] = np.random.default_rng(0).poisson(0.2, (100, 200))
    elif kind == "overexposed sky":
        values[:, :100] = np.linspace(265, 235, 100).clip(max=255)[:, None]
    else:
        values[:, :100], options = 0, {"mask": np.ones((200, 200), bool)}
    assert not read_nodata_mask(write_raster(tmp_path / "a.tif", values, **options)).any()


def test_a_blank_tile_is_nodata(tmp_path):
    assert read_nodata_mask(write_raster(tmp_path / "a.tif", np.zeros((3, 200, 200), "u1"))).all()
