"""Label rasters whose stored values are not plain class codes."""

import numpy as np
import pytest
import rasterio
from helpers import make_label, make_noise_image, write_raster
from PIL import Image
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter

from mmseg_diff.geo.labels.reader import open_labels
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.windows import get_full_window
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.legend import survey_legend

LABEL, MASK = make_label(), make_label(classes=2)
SOFT_MASK = gaussian_filter(MASK.astype("float32"), 0.8)
IS_VALID = np.indices(LABEL.shape)[1] >= 10


def decode_label(path, table=None, **options):
    table_path = table and path.with_name("classes.csv")
    if table:
        table_path.write_text(table, encoding="utf-8")
    legend, _ = survey_legend([path], table_path)
    image = open_raster(write_raster(path.with_name("image.tif"), make_noise_image()))
    labels = open_labels(Scene("a", image.name, label=path, **options), image, legend)
    return legend, labels.read(get_full_window(image.shape))


@pytest.mark.parametrize("table", [None, "value,name\n0,other\n1,roof"])
@pytest.mark.parametrize(
    "dtype, maximum, band_count",
    [("uint8", 255, 1), ("uint8", 255, 3), ("uint16", 65535, 1), ("float32", 1, 1)],
)
def test_soft_masks_are_thresholded_at_half(tmp_path, dtype, maximum, band_count, table):
    levels = (SOFT_MASK * maximum).astype(dtype)
    legend, actual = decode_label(write_raster(tmp_path / "l.tif", [levels] * band_count), table)
    np.testing.assert_array_equal(actual, levels >= maximum / 2)
    assert len(legend.classes) == 2 and not set(legend.values) & set(legend.ignore)


def test_a_soft_jpeg_mask_has_no_unknown_pixels(tmp_path):
    Image.fromarray((SOFT_MASK * 255).astype("uint8")).save(path := tmp_path / "l.jpg", quality=60)
    np.testing.assert_array_equal(decode_label(path)[1], np.array(Image.open(path)) > 127)


@pytest.mark.parametrize("codes", [(0, 128, 255), (0, 85, 170, 255), tuple(range(0, 200, 10))])
def test_grey_class_codes_are_not_a_soft_mask(tmp_path, codes):
    label = np.arange(48).reshape(6, 8).repeat(8, 0).repeat(8, 1) % len(codes)
    _, actual = decode_label(write_raster(tmp_path / "l.tif", np.uint8(codes)[label]))
    np.testing.assert_array_equal(actual, label)


@pytest.mark.parametrize("table", [None, "value,name\n0,a\n1,b\n2,c"])
@pytest.mark.parametrize(
    "fill_value",
    [np.int8(-1), np.int8(-128), np.int16(-9999), np.uint16(65535), np.float32(-3.4e38)],
)
def test_an_undeclared_fill_value_is_unlabelled(tmp_path, fill_value, table):
    codes = np.where(IS_VALID, LABEL.astype(fill_value.dtype), fill_value)
    _, actual = decode_label(write_raster(tmp_path / "l.tif", codes), table)
    np.testing.assert_array_equal(actual, np.where(IS_VALID, LABEL, IGNORE))


def test_mask_and_alpha_bands_hide_labels(tmp_path):
    Image.fromarray(np.dstack([LABEL, np.uint8(255) * IS_VALID])).save(tmp_path / "l.png")
    for path in (tmp_path / "l.png", write_raster(tmp_path / "l.tif", LABEL, mask=IS_VALID)):
        np.testing.assert_array_equal(decode_label(path)[1], np.where(IS_VALID, LABEL, IGNORE))


def test_transparency_around_a_single_code_is_background(tmp_path):
    Image.fromarray(np.dstack([MASK * 255] * 2)).save(path := tmp_path / "l.png")
    np.testing.assert_array_equal(decode_label(path)[1], MASK)


def test_scale_and_offset_are_applied(tmp_path):
    path = write_raster(tmp_path / "l.tif", np.where(IS_VALID, LABEL * 10 + 20, 7), nodata=7)
    with rasterio.open(path, "r+") as raster:
        raster.scales, raster.offsets = [0.1], [-1]
    _, actual = decode_label(path, "value,name\n1,a\n2,b\n3,c")
    np.testing.assert_array_equal(actual, np.where(IS_VALID, LABEL, IGNORE))


@pytest.mark.parametrize(
    "first_class, class_count, level", [(1, 3, 1), (0, 3, 1), (0, 4, 1), (1, 5, 255), (0, 6, 0.9)]
)
def test_one_hot_bands_are_classes(tmp_path, first_class, class_count, level):
    label = make_label(classes=class_count)
    bands = (label == np.arange(first_class, class_count)[:, None, None]) * level
    path = write_raster(tmp_path / "l.tif", bands.astype("float32" if level < 1 else "uint8"))
    np.testing.assert_array_equal(decode_label(path)[1], label)
    table = "value,name\n" + "".join(f"{value},{value % 2}x\n" for value in range(class_count))
    np.testing.assert_array_equal(decode_label(path, table)[1], label % 2)


@pytest.mark.parametrize("object_count", [30, 255, 600])
def test_instance_ids_are_one_class(tmp_path, object_count):
    ids = np.zeros((48, 64), "uint16")
    ids[::2, ::2].flat[:object_count] = np.arange(1, object_count + 1)
    np.testing.assert_array_equal(decode_label(write_raster(tmp_path / "l.tif", ids))[1], ids > 0)


def test_a_class_in_one_pixel_of_many_blocks_is_found(tmp_path):
    label = np.zeros((512 * 402, 2), "uint8")
    label[600, 0] = 2
    paths = [write_raster(tmp_path / f"{index}.tif", MASK) for index in range(4)]
    legend, _ = survey_legend([*paths, write_raster(tmp_path / "l.tif", label)])
    assert legend.values == (0, 1, 2)


def test_zero_is_unlabelled_in_converted_isprs_tiles(tmp_path):
    label = make_label(classes=7)
    Image.fromarray(label).save(path := tmp_path / "area1_0_0_64_48.png")
    np.testing.assert_array_equal(decode_label(path)[1], np.where(label, label - 1, IGNORE))


def test_codes_that_share_a_name_are_one_class(tmp_path):
    name = "forest\u200cedge\u200d"
    table = f"value,colour,name\n0,#ff0000,{name}\n1,#00ff00,Road\n2,#0000ff,{name}\n255,,road"
    colours = np.uint8(255) * (np.arange(3)[:, None, None] == LABEL)
    for codes in (LABEL, np.where(LABEL == 1, 255, LABEL), colours):
        legend, actual = decode_label(write_raster(tmp_path / "l.tif", codes), table)
        np.testing.assert_array_equal(actual, LABEL == 1)
        assert legend.classes == (name, "Road") and IGNORE not in legend.ignore


@pytest.mark.parametrize("offset", [24, 1000])
def test_a_shared_raster_leaves_the_rest_of_a_tile_unlabelled(tmp_path, offset):
    grid = from_origin(500_000 + offset / 2, 5_400_000, 0.5, 0.5)
    path = write_raster(tmp_path / "l.tif", LABEL, transform=grid)
    expected = np.pad(LABEL, ((0, 0), (offset, 0)), constant_values=IGNORE)[:, :64]
    np.testing.assert_array_equal(decode_label(path, shared_label=True)[1], expected)


def test_a_dozen_classes_of_one_region_each_are_no_instance_ids(tmp_path, caplog):
    label = np.zeros((48, 64), np.uint8)
    label[:8, :55] = np.arange(1, 12).repeat(5)
    legend, _ = survey_legend([write_raster(tmp_path / "a.tif", label)])
    assert legend.values == tuple(range(12)) and "instance IDs" in caplog.text
