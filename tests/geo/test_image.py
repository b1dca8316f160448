import socket

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from helpers import GRID, RGB, make_noise_image, read_raster, write_raster
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from mmseg_diff.errors import InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.image import ImageReader
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.windows import get_full_window
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.bands import survey_bands


def read_full_image(path, bands=None):
    reader = ImageReader(path, bands)
    return reader.read(get_full_window(reader.raster.shape))


@pytest.mark.parametrize("bands", [1, 3, 4, 13])
@pytest.mark.parametrize(
    "dtype, low, high",
    [("uint8", 0, 255), ("uint16", 0, 65535), ("int16", -2000, 30000), ("float32", -1, 2)],
)
def test_bands_are_read_in_file_order_without_clipping(tmp_path, bands, dtype, low, high):
    values = np.random.default_rng(0).uniform(low, high, (bands, 20, 30)).astype(dtype)
    np.testing.assert_array_equal(
        read_full_image(write_raster(tmp_path / "é a.TIF", values)), values
    )


def test_png_jpeg_vrt_and_paletted_images_are_read(tmp_path):
    values = make_noise_image()
    np.testing.assert_array_equal(
        read_full_image(write_raster(tmp_path / "a.png", values, False)), values
    )
    rasterio.shutil.copy(write_raster(tmp_path / "a.tif", values), tmp_path / "a.vrt", driver="VRT")
    np.testing.assert_array_equal(read_full_image(tmp_path / "a.vrt"), values)
    uniform = np.broadcast_to(np.uint8([200, 90, 30])[:, None, None], (3, 16, 16))
    np.testing.assert_allclose(
        read_full_image(write_raster(tmp_path / "a.jpg", uniform, False)), uniform, atol=2
    )
    write_raster(tmp_path / "p.tif", np.ones((4, 4), np.uint8), colormap={1: (9, 8, 7, 255)})
    assert read_full_image(tmp_path / "p.tif")[:, 0, 0].tolist() == [9, 8, 7]


def test_infrared_tagged_as_alpha_is_a_band(tmp_path):
    values = make_noise_image(bands=4)
    values[3, :5] = 0
    path = write_raster(tmp_path / "a.tif", values)
    assert open_raster(path).colorinterp[3] == ColorInterp.alpha
    np.testing.assert_array_equal(read_full_image(path), values)
    with pytest.raises(InputError, match=r"a\.tif has 4 bands, but the model expects 3"):
        ImageReader(path, 3)


@pytest.mark.parametrize("encoding", ["alpha", "mask", "nodata", "nan", "sentinel"])
def test_masked_border_is_nodata_and_black_pixels_are_valid(tmp_path, encoding):
    values, valid = make_noise_image(), np.ones((48, 64), bool)
    valid[:, :10] = False
    values[:, 20:24, 20:24] = 0
    values[0, 30, 30] = 255  # A pixel with one saturated band is also valid.
    path = tmp_path / "a.tif"
    if encoding == "alpha":
        write_raster(path, np.vstack([values * valid, 255 * valid[None]]).astype(np.uint8))
    elif encoding == "mask":
        write_raster(path, values * valid, mask=valid)
    elif encoding == "nodata":
        write_raster(path, np.where(valid, values, 255).astype(np.uint8), nodata=255)
    else:
        write_raster(
            path,
            np.where(valid, values, np.nan if encoding == "nan" else -3.4e38).astype("float32"),
        )
    np.testing.assert_array_equal(read_full_image(path, 3), np.where(valid, values, np.nan))


def test_alpha_mask_is_not_read_as_infrared(tmp_path):
    path = write_raster(
        tmp_path / "a.tif", np.vstack([make_noise_image(), np.full((1, 48, 64), 255, "uint8")])
    )
    with pytest.raises(InputError, match="3 bands and an alpha mask, but the model expects 4"):
        ImageReader(path, 4)


@pytest.mark.parametrize(
    "dtype, factor, bands, accepted",
    [
        ("uint16", 16, RGB, False),
        ("float32", 1 / 255, RGB, False),
        ("float32", 1, RGB, True),
        ("uint16", 1, RGB, True),
        ("uint8", 1, dict(mean=[1500] * 3, std=[700] * 3, dtype="uint16"), False),
        ("uint16", 40, dict(mean=[1500] * 3, std=[700] * 3, dtype="uint16"), True),
        ("uint8", 1, dict(mean=[0.2] * 3, std=[0.1] * 3, dtype="float32"), False),
    ],
)
def test_value_range_must_match_the_model(tmp_path, dtype, factor, bands, accepted):
    values = (make_noise_image() * float(factor)).astype(dtype)
    reader = ImageReader(write_raster(tmp_path / "a.tif", values))
    if accepted:
        reader.check_range(Bands(**bands))
    else:
        with pytest.raises(InputError, match=rf"a\.tif holds {dtype} values.*model expects"):
            reader.check_range(Bands(**bands))


def test_an_oversized_raster_is_rejected(tmp_path):
    (tmp_path / "a.vrt").write_text(
        '<VRTDataset rasterXSize="2000000" rasterYSize="9"><VRTRasterBand band="1"/></VRTDataset>'
    )
    with pytest.raises(InputError, match="The limits are"):
        open_raster(tmp_path / "a.vrt")


@pytest.mark.parametrize(
    "name, count",
    [
        ("RGBA.uint16", 3),
        ("all-nodata", 4),
        ("cogeo", 3),
        ("float_nan", 1),
        ("float_raster_with_nodata", 1),
        ("rgb1", 3),
        ("rgb1_fake_nir_epsg3857", 1),
        ("rotated", 1),
    ],
)
def test_real_geotiffs_match_the_gdal_mask(real_data, name, count):
    path = real_data / "geotiff" / f"{name}.tif"
    expected = np.where(open_raster(path).dataset_mask() > 0, read_raster(path)[:count], np.nan)
    np.testing.assert_array_equal(read_full_image(path), expected)


def test_an_undeclared_fill_value_is_nodata(tmp_path):
    values = np.int16([[[5, -9999, -32768, -20]]])
    np.testing.assert_array_equal(
        read_full_image(write_raster(tmp_path / "a.tif", values)), [[[5, np.nan, np.nan, -20]]]
    )


def write_tagged_raster(path, values, tags=None, **properties):
    with rasterio.open(write_raster(path, values), "r+") as raster:
        if tags:
            raster.colorinterp = [ColorInterp[tag] for tag in tags.split()]
        for name, value in properties.items():
            setattr(raster, name, value)
    return path


def survey_images(*paths):
    return survey_bands([Scene(path.stem, path) for path in paths], "none")


@pytest.mark.parametrize(
    "names, tags, descriptions, order",
    [
        (None, "blue green red", None, [2, 1, 0]),
        (None, "gray undefined undefined", None, [0, 1, 2]),
        (None, None, ("B2 (Blue)", "B3 (Green)", "B4 (Red)"), [2, 1, 0]),
        (None, None, ("NIR", "Red", "Green"), [0, 1, 2]),
        (["red", "green", "blue", "nir"], "blue green red undefined", None, [2, 1, 0, 3]),
        (["red", "green", "blue", ""], "nir red green blue", None, [1, 2, 3, 0]),
        (["blue", "green", "red", "nir"], None, None, [0, 1, 2, 3]),
        (["vv", "vh"], None, ("VH", "VV"), [1, 0]),
        (["may", "june"], None, ("June", "July"), [0, 1]),
    ],
)
def test_named_bands_are_read_in_the_model_order(tmp_path, names, tags, descriptions, order):
    values = make_noise_image(bands=len(order))
    properties = {"descriptions": descriptions} if descriptions else {}
    path = write_tagged_raster(tmp_path / "a.tif", values, tags, **properties)
    bands = Bands([100] * len(order), [50] * len(order), names=names)
    np.testing.assert_array_equal(read_full_image(path, bands), values[order])
    is_assumed = names is None and order != sorted(order)
    assert ("set bands.names" in "".join(ImageReader(path, bands).notes)) == is_assumed


@pytest.mark.parametrize("suffix", ["", " undefined"])
def test_survey_combines_scenes_with_different_band_orders(tmp_path, suffix):
    values = make_noise_image(bands=3 + bool(suffix))
    values[0] //= 4
    reordered = np.vstack([values[2::-1], values[3:]])
    paths = [
        write_tagged_raster(tmp_path / "a.tif", reordered, "blue green red" + suffix),
        write_raster(tmp_path / "b.tif", values),
    ]
    bands, _ = survey_images(*paths)
    np.testing.assert_allclose(bands.mean, values.mean((1, 2)), rtol=1e-3)
    for path in paths:
        np.testing.assert_array_equal(read_full_image(path, bands), values)


def test_scale_and_offset_apply_unless_the_model_was_trained_on_stored_values(tmp_path):
    values = make_noise_image(bands=1).astype("uint16") * 20
    first = write_tagged_raster(tmp_path / "a.tif", values, scales=[1e-4])
    second = write_tagged_raster(
        tmp_path / "b.tif", values * 2 + 2000, scales=[5e-5], offsets=[-0.1]
    )
    untagged = write_raster(tmp_path / "c.tif", values)
    bands, _ = survey_images(first)
    for path in first, second, untagged:
        np.testing.assert_allclose(read_full_image(path, bands), values / 1e4, atol=1e-6)
    for stored_bands in Bands([2500], [1500], "uint16"), survey_images(untagged)[0]:
        np.testing.assert_array_equal(read_full_image(first, stored_bands), values)


@pytest.mark.parametrize(
    "dtype, opaque, position", [("float32", 1, 3), ("int16", 32767, 3), ("uint16", 255, 0)]
)
def test_alpha_of_any_type_and_position_is_a_mask(tmp_path, dtype, opaque, position):
    values, valid = make_noise_image().astype(dtype), np.indices((48, 64))[1] > 9
    tags = ["red", "green", "blue"]
    tags.insert(position, "alpha")
    stacked = np.insert(values, position, valid * opaque, 0)
    path = write_tagged_raster(tmp_path / "a.tif", stacked, " ".join(tags))
    np.testing.assert_array_equal(read_full_image(path), np.where(valid, values, np.nan))


@pytest.mark.parametrize("mode, colour", [("P", 7), ("L", 7), ("RGB", (7, 8, 9))])
def test_png_transparency_is_nodata(tmp_path, mode, colour):
    image = Image.new(mode, (3, 1), (7, 80, 90) if mode == "RGB" else 80)
    if mode == "P":
        image.putpalette([100] * 768)
    image.putpixel((1, 0), colour)
    image.save(tmp_path / "a.png", transparency=colour)
    assert np.isnan(read_full_image(tmp_path / "a.png")[0, 0]).tolist() == [False, True, False]


def test_per_band_masks_are_combined(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.full((2, 1, 3), 9, "uint8"))
    masks = write_raster(tmp_path / "m.tif", np.uint8([[[0, 255, 255]], [[255, 255, 0]]]))
    with rasterio.open(masks, "r+") as raster:
        raster.update_tags(INTERNAL_MASK_FLAGS_1=0, INTERNAL_MASK_FLAGS_2=0)
    masks.rename(tmp_path / "a.tif.msk")
    np.testing.assert_array_equal(read_full_image(path), [[[np.nan, 9, np.nan]]] * 2)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_exif_orientation_is_applied_as_pillow_applies_it(tmp_path, suffix):
    image = Image.fromarray(np.moveaxis(make_noise_image()[:, :12, :20], 0, -1))
    image.save(tmp_path / f"stored{suffix}")
    stored = Image.fromarray(np.moveaxis(read_raster(tmp_path / f"stored{suffix}"), 0, -1))
    for orientation in range(1, 9):
        stored.getexif()[274] = orientation
        image.save(path := tmp_path / f"{orientation}{suffix}", exif=stored.getexif())
        expected = np.moveaxis(np.array(ImageOps.exif_transpose(stored)), -1, 0)
        np.testing.assert_array_equal(read_full_image(path), expected)
        actual = ImageReader(path).read(Window(1, 2, 7, 4))
        np.testing.assert_array_equal(actual, expected[:, 2:6, 1:8])


def test_a_label_of_the_stored_size_is_rotated_with_its_image(tmp_path):
    values, exif = np.arange(6, dtype="uint8").reshape(2, 3), Image.Exif()
    exif[274] = 6
    Image.fromarray(values).save(tmp_path / "a.png", exif=exif)
    image = open_raster(tmp_path / "a.png")
    for label in values, np.rot90(values, -1):
        path = write_raster(tmp_path / "b.png", label, False)
        np.testing.assert_array_equal(open_raster(path, image).read(), image.read())


def test_complex_samples_are_read_as_magnitudes(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.complex64([[3 + 4j, -5 - 12j]]))
    np.testing.assert_allclose(read_full_image(path), [[[5, 13]]], rtol=1e-6)
    assert survey_images(path)[0].mean == (9,)


def test_an_empty_band_is_excluded_and_named(tmp_path):
    values = make_noise_image(bands=6).astype("int16")
    complete = write_raster(tmp_path / "a.tif", values)
    values[3] = -32768
    path = write_raster(tmp_path / "b.tif", values, nodata=-32768)
    expected = np.delete(values, 3, 0)
    bands, notes = survey_images(complete, path)
    assert any("Band 4 is excluded" in note for note in notes)
    for source in complete, path, write_raster(tmp_path / "c.tif", expected):
        np.testing.assert_array_equal(read_full_image(source, bands), expected)
    with pytest.raises(InputError, match=r"only nodata in the bands \[4\]"):
        ImageReader(path).check_range(survey_images(complete)[0])


def test_sampling_finds_a_thin_survey_and_its_infrared_band(tmp_path):
    values = np.zeros((4, 600, 600), "uint8")
    values[:, 100:110] = np.uint8([90, 100, 110, 120])[:, None, None]
    bands, _ = survey_images(write_raster(tmp_path / "a.tif", values))
    assert bands.mean == (90, 100, 110, 120)


@pytest.mark.parametrize("encoding", ["power", "decibels", "amplitude"])
def test_radar_scenes_of_any_brightness_are_accepted(tmp_path, encoding):
    paths, speckle = [], np.random.default_rng(0).gamma(4, 0.25, (2, 20, 20))
    for index, power in enumerate(level * speckle for level in (0.1, 0.001, 3)):
        values = {
            "power": power.astype("float32"),
            "decibels": 10 * np.log10(power).astype("float32"),
            "amplitude": (1000 * power**0.5).astype("uint16"),
        }[encoding]
        paths.append(write_raster(tmp_path / f"{index}.tif", values))
    for bands, _ in survey_images(*paths), survey_images(paths[0]):
        for path in paths:
            ImageReader(path, bands).check_range(bands)


@pytest.mark.parametrize(
    "mean, value", [(0.1, -12), (-12, 0.1), (0.2, 120), (120, 0.3), (2000, 0.3)]
)
def test_floats_in_other_units_are_rejected(tmp_path, mean, value):
    path = write_raster(tmp_path / "a.tif", np.full((4, 4), value, "float32"))
    with pytest.raises(InputError, match="model expects"):
        ImageReader(path).check_range(Bands([mean], [abs(mean) / 3], "float32"))


def test_the_model_pixel_size_is_that_of_most_ground(tmp_path):
    paths = [
        write_raster(
            tmp_path / f"{index}.tif",
            make_noise_image(),
            transform=rasterio.Affine(size, 0, GRID["transform"].c, 0, -size, GRID["transform"].f),
        )
        for index, size in enumerate([0.2, 0.2, 0.4])
    ]
    bands, notes = survey_images(*paths)
    assert bands.pixel_metres == 0.4 and any("(0.2, 0.4 m)" in note for note in notes)


@pytest.mark.parametrize("name", ["a!b/a.tif", "a;b/c?d#e.tif", "zip:/a!b.tif", "file:a.tif"])
def test_paths_are_literal(tmp_path, monkeypatch, name):
    write_raster(tmp_path / name, values := make_noise_image())
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(read_full_image(name), values)


@pytest.mark.parametrize("source", ["/vsicurl/{url}", "{url}", "inner.vrt", "service.tif"])
def test_a_url_inside_a_file_is_not_opened(tmp_path, monkeypatch, source):
    monkeypatch.setenv("GDAL_HTTP_TIMEOUT", "1")
    template = (
        '<VRTDataset rasterXSize="4" rasterYSize="4"><VRTRasterBand band="1"><SimpleSource>'
        '<SourceFilename relativeToVRT="1">{}</SourceFilename>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.tif"
        (tmp_path / "inner.vrt").write_text(template.format(url))
        (tmp_path / "service.tif").write_text(
            f"<GDAL_WMTS><GetCapabilitiesUrl>{url}</GetCapabilitiesUrl></GDAL_WMTS>"
        )
        (tmp_path / "a.vrt").write_text(template.format(source.format(url=url)))
        with pytest.raises(InputError, match="only local rasters"):
            read_full_image(tmp_path / "a.vrt")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
