from dataclasses import asdict

import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import GRID, RGB, make_noise_image, write_raster
from hypothesis import given, settings
from hypothesis import strategies as st
from rasterio.enums import ColorInterp
from rasterio.transform import from_origin
from rasterio.warp import transform
from rasterio.windows import Window

from mmseg_diff.errors import InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.height import height_of_array
from mmseg_diff.geo.height.above_ground import read_filled
from mmseg_diff.geo.height.surface import Surface
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.height import survey_height

SHAPE = (320, 384)
ABSOLUTE = Bands(**RGB, height="absolute", ground_window=256)


def make_building_heights():
    heights = np.zeros(SHAPE, np.float32)
    heights[40:190, 60:220] = 12  # Wider than a window.
    heights[240:270, 280:340] = 6
    return heights


def make_village_heights(size=512):
    """Return houses of 24 x 28 px and 5 to 11 m, 64 px apart."""
    rows, columns = np.indices((size, size))
    house_mask = ((rows - 20) % 64 < 24) & ((columns - 18) % 64 < 28)
    return np.float32(house_mask * (5 + (rows // 64 + 3 * (columns // 64)) % 7))


def read_heights(directory, dsm, kind="absolute", window=None, **profile):
    image = write_raster(directory / "image.tif", make_noise_image(SHAPE))
    scene = Scene("a", image, write_raster(directory / "dsm.tif", dsm, **profile))
    reader = SceneReader(scene, Bands(**RGB, height=kind, ground_window=256))
    reader.check_ranges()
    return reader.read(window or reader.region)[-1]


@pytest.mark.parametrize("slope", [0, 0.02, 0.3])
def test_ground_is_found_under_wide_roofs_and_on_slopes(tmp_path, slope):
    terrain = 250 + slope * np.indices(SHAPE).sum(0, dtype=np.float32)
    dsm, expected = terrain + make_building_heights(), make_building_heights()
    np.testing.assert_allclose(read_heights(tmp_path, dsm), expected, atol=0.01)
    roof = read_heights(tmp_path, dsm, window=Window(100, 80, 64, 64))
    np.testing.assert_allclose(roof, expected[80:144, 100:164], atol=0.01)


@pytest.mark.parametrize(
    "compute_terrain",
    [
        lambda y, x: 20 * np.sin(x / 48) * np.cos(y / 48),
        lambda y, x: 6 * np.sin(x / 27 + 1) * np.cos(y / 30),
        lambda y, x: -0.3 * np.abs(0.8 * x + 0.6 * y - 130),
    ],
    ids=["hills", "knolls", "ridge"],
)
def test_ground_follows_the_terrain(compute_terrain):
    expected = make_village_heights()
    terrain = 300 + compute_terrain(*np.indices(expected.shape) * 0.5)
    errors = np.abs(height_of_array(expected + terrain, ABSOLUTE) - expected)
    assert errors.mean() < 0.4
    assert np.quantile(errors, 0.99) < 1.5


def test_ground_follows_terraces_to_within_about_a_step():
    y, x = np.indices((512, 512)) * 0.5
    terrain = 300 + 1.5 * ((0.8 * x + 0.6 * y) // 25).clip(2, 11)
    errors = height_of_array(make_village_heights() + terrain, ABSOLUTE) - make_village_heights()
    assert np.median(np.abs(errors)) < 0.75
    assert np.quantile(np.abs(errors), 0.95) < 2


def test_a_forest_on_a_hill_stays_raised():
    y, x = np.indices((512, 512)) * 0.5
    forest_mask = np.hypot(y - 128, x - 128) < 45
    canopy = forest_mask * (18 + 3 * np.sin(x) * np.sin(y))
    heights = height_of_array(canopy + 300 + 10 * np.sin(x / 80) * np.sin(y / 80), ABSOLUTE)
    assert np.abs(heights - canopy)[forest_mask].mean() < 1


def test_the_tiles_of_a_large_scene_join(monkeypatch):
    expected = make_village_heights()
    monkeypatch.setattr("mmseg_diff.geo.height.ground._TILE_CELLS", 40)
    monkeypatch.setattr("mmseg_diff.geo.height.ground._TILE_MARGIN_CELLS", 8)
    dsm = expected + 250 + 0.1 * np.indices(expected.shape).sum(0)
    np.testing.assert_allclose(height_of_array(dsm, ABSOLUTE), expected, atol=0.02)


@pytest.mark.parametrize("shape", [(1, 1), (1, 90), (5, 3), (9, 200)])
def test_tiny_dsms_are_ground(shape):
    np.testing.assert_allclose(height_of_array(np.full(shape, 40.0), ABSOLUTE), 0, atol=1e-4)


@pytest.mark.parametrize("shift", [-400, 0.37, 250, 4000])
def test_heights_are_invariant_to_a_dsm_offset(shift):
    dsm = make_building_heights() + np.random.default_rng(0).normal(0, 0.1, SHAPE)
    heights = height_of_array(dsm + shift, ABSOLUTE)
    np.testing.assert_allclose(heights, height_of_array(dsm, ABSOLUTE), atol=0.05)
    # The lowest decile of the noise is 1.28 standard deviations below the ground.
    assert np.median(heights - dsm) == pytest.approx(0.128, abs=0.02)
    np.testing.assert_allclose(heights - dsm, 0.128, atol=0.4)


@pytest.mark.parametrize("spike", [5000, -3000])
def test_a_spike_has_a_local_effect(spike):
    dsm = make_building_heights() + 250
    dsm[200:206, 20:26] += spike
    np.testing.assert_allclose(height_of_array(dsm, ABSOLUTE), dsm - 250, atol=1e-3)


def test_a_flat_dsm_is_ground_and_height_above_ground_is_unshifted(tmp_path):
    np.testing.assert_allclose(read_heights(tmp_path, np.full(SHAPE, 77, np.float32)), 0, atol=1e-4)
    np.testing.assert_array_equal(
        read_heights(tmp_path, make_building_heights() + 2, "above_ground"),
        make_building_heights() + 2,
    )


@pytest.mark.parametrize(
    "fill_value, nodata", [(np.nan, None), (-9999, -9999), (-9999, None), (-3.4e38, None), (0, 0)]
)
def test_nodata_is_interpolated_from_its_boundary(tmp_path, fill_value, nodata):
    dsm = make_building_heights() + 250
    dsm[100:110, 100:110] = dsm[200:320, :150] = fill_value
    np.testing.assert_allclose(
        read_heights(tmp_path, dsm, nodata=nodata), make_building_heights(), atol=0.01
    )


@settings(max_examples=15)
@given(st.integers(0, 250), st.integers(0, 300))
def test_a_pixel_does_not_depend_on_its_window(top, left):
    rng = np.random.default_rng(1)
    dsm = (make_building_heights() + rng.normal(250, 1, SHAPE)).astype(np.float32)
    dsm[90:170, 150:260] = np.nan
    read = Surface(lambda window: dsm[window.toslices()].copy(), SHAPE, 256, 4).read_filtered
    window = Window(left, top, 64, 64)
    np.testing.assert_allclose(
        read_filled(read, SHAPE, window),
        height_of_array(dsm, ABSOLUTE)[window.toslices()],
        atol=1e-4,
        equal_nan=False,
    )


def compute_ramp_height(x, y):
    return 0.05 * (np.asarray(x) - 500_000) + 0.02 * (5_400_000 - np.asarray(y))


@pytest.mark.parametrize(
    "crs, grid",
    [
        ("EPSG:32632", from_origin(499_990.3, 5_400_011, 2, 2)),
        ("EPSG:32632", from_origin(499_999, 5_400_001, 0.1, 0.1)),
        ("EPSG:4326", from_origin(8.9995, 48.7535, 2e-5, 2e-5)),
        ("EPSG:32632", from_origin(499_900, 5_400_020, 1, 1) * Affine.rotation(-10)),
        (None, from_origin(499_990, 5_400_011, 1, 1)),
    ],
)
def test_a_dsm_on_another_grid_is_warped(tmp_path, crs, grid):
    size = 2000 if abs(grid.a) == 0.1 else 400
    x, y = grid * (np.indices((size, size))[::-1] + 0.5)
    if crs == "EPSG:4326":
        x, y = np.reshape(transform(crs, GRID["crs"], x.ravel(), y.ravel()), (2, size, size))
    dsm = compute_ramp_height(x, y).astype(np.float32)
    dsm[size // 4, size // 3] = -9999  # Undeclared, and must not affect adjacent pixels.
    heights = read_heights(tmp_path, dsm, "above_ground", crs=crs, transform=grid)
    expected = compute_ramp_height(*(GRID["transform"] * (np.indices(SHAPE)[::-1] + 0.5)))
    errors = np.abs(heights - expected)
    # Bilinear resampling is exact on a ramp, except at the nodata pixel and after subsampling.
    # A shift of half an image pixel gives an error of at least 0.005.
    assert np.quantile(errors, 0.999) < 0.004
    assert errors.max() < 0.025


@pytest.mark.parametrize("georeferenced", [True, False])
def test_a_dsm_one_pixel_narrower_is_padded(tmp_path, georeferenced):
    dsm = np.random.default_rng(0).uniform(0, 5, (SHAPE[0], SHAPE[1] - 1)).astype(np.float32)
    heights = read_heights(tmp_path, dsm, "above_ground", georeferenced=georeferenced)
    np.testing.assert_array_equal(heights, np.hstack([dsm, dsm[:, -1:]]))


def test_invalid_dsms_report_the_cause(tmp_path):
    with pytest.raises(InputError, match=r"dsm\.tif \(x 400000 to 400192.*none of.*x 500000 to"):
        read_heights(
            tmp_path, make_building_heights(), transform=from_origin(400_000, 5_400_000, 0.5, 0.5)
        )
    with pytest.raises(InputError, match="is 192 x 160 px but"):
        read_heights(tmp_path, make_building_heights()[::2, ::2], georeferenced=False)
    with pytest.raises(InputError, match="only nodata"):
        read_heights(tmp_path, make_building_heights() * np.nan)
    with pytest.raises(InputError, match="colour image"):
        read_heights(tmp_path, make_noise_image(SHAPE))


def test_zeros_are_fill_far_below_the_terrain_and_ground_under_roofs(tmp_path):
    dsm = make_building_heights() + 250
    dsm[:, :30] = 0
    np.testing.assert_allclose(read_heights(tmp_path, dsm), make_building_heights(), atol=0.01)
    np.testing.assert_array_equal(
        read_heights(tmp_path, make_building_heights(), "above_ground", nodata=0),
        make_building_heights(),
    )


def test_an_unrelated_local_crs_is_rejected(tmp_path):
    with pytest.raises(InputError, match="covers none of"):
        read_heights(
            tmp_path,
            make_building_heights(),
            crs='LOCAL_CS["site",UNIT["metre",1]]',
            transform=from_origin(0, 0, 0.5, 0.5),
        )


VILLAGE = make_village_heights()
ROWS, COLUMNS = np.indices(VILLAGE.shape, np.float32)
HILL = 100 + 30 * np.sin(ROWS / 200) + 0.1 * COLUMNS


def write_heights(path, values, properties=None, **profile):
    write_raster(path, values, **profile)
    with rasterio.open(path, "r+") as file:
        for name, value in (properties or {}).items():
            setattr(file, name, value)
    return path


def write_scene(directory, dsm, dtm=None, name="a", image=None, **options):
    image = np.full((3, *dsm.shape[-2:]), 90, np.uint8) if image is None else image
    return Scene(
        name,
        write_raster(directory / f"images/{name}.tif", image, nodata=0),
        write_heights(directory / f"dsm/{name}.tif", dsm, **options),
        dtm=dtm,
    )


def read_scene(scene, **band_options):
    """Return the checked heights and the joined notes."""
    defaults = dict(RGB, height="above_ground", ground_window=200, pixel_metres=0.5)
    reader = SceneReader(scene, Bands(**defaults | band_options))
    reader.check_ranges()
    return reader.height.read(reader.region), " ".join(reader.dsm.list_coverage_notes())


@pytest.mark.parametrize(
    "stored, options",
    [
        (VILLAGE / 0.3048, {"properties": {"units": ["ft"]}}),
        (VILLAGE * 3937 / 1200, {"properties": {"units": ["US survey foot"]}}),
        (VILLAGE * 3937 / 1200, {"crs": "EPSG:32632+6360"}),
        (np.uint16(VILLAGE * 100), {"properties": {"units": ["cm"]}}),
        (np.uint8(VILLAGE * 10), {"properties": {"units": ["Decimetres"]}}),
        (
            np.int16(VILLAGE * 1000 - 20_000),
            {"properties": {"units": ["cm"], "scales": [0.1], "offsets": [2000]}},
        ),
    ],
)
def test_declared_units_are_converted(tmp_path, stored, options):
    scene = write_scene(tmp_path, stored, **options)
    heights, notes = read_scene(scene, height_unit="m")
    np.testing.assert_allclose(heights, VILLAGE, atol=1e-5)
    assert not notes
    heights, _ = read_scene(scene, height_unit="dm", height_scale=40)
    np.testing.assert_allclose(heights, 10 * VILLAGE, atol=1e-4)


def test_a_model_without_a_unit_takes_metres_unless_its_pixels_are_in_feet(tmp_path):
    scene = write_scene(tmp_path, VILLAGE / 0.3048, properties={"units": ["ft"]})
    heights, notes = read_scene(scene)
    np.testing.assert_allclose(heights, VILLAGE, atol=1e-5)
    assert "assuming that the model takes metres" in notes
    for options in ({"pixel_metres": 0.6096}, {"dsm_scale": 1}):
        heights, notes = read_scene(scene, height_scale=13, **options)
        np.testing.assert_array_equal(heights, VILLAGE / 0.3048)
        assert not notes


@pytest.mark.parametrize("dtype, opaque", [("float32", 1), ("int16", 32767), ("uint8", 255)])
def test_transparent_pixels_are_nodata(tmp_path, dtype, opaque):
    alpha = np.where((ROWS < 10) & (COLUMNS > 100), 0, opaque)
    stored = np.stack([np.where(alpha, VILLAGE + 60, 3), alpha]).astype(dtype)
    colours = [ColorInterp.gray, ColorInterp.alpha]
    scene = write_scene(tmp_path, stored, properties={"colorinterp": colours})
    np.testing.assert_allclose(read_scene(scene, height="absolute")[0], VILLAGE, atol=1e-3)


def test_the_surface_band_is_selected_by_its_description(tmp_path):
    stored = np.stack([0.2 * VILLAGE, 0.6 * VILLAGE, VILLAGE, 0 * VILLAGE + 4])
    properties = {"descriptions": ["min", "mean", "Z max", "count"]}
    heights, _ = read_scene(write_scene(tmp_path, stored, properties=properties))
    np.testing.assert_array_equal(heights, VILLAGE)


@pytest.mark.parametrize("terrain", [20, 45 + 0.02 * COLUMNS, -6, 250, 0.06 * COLUMNS])
def test_elevations_are_detected(tmp_path, terrain):
    heights, notes = read_scene(write_scene(tmp_path, VILLAGE + terrain))
    np.testing.assert_allclose(heights, VILLAGE, atol=0.01)
    assert "holds elevations" in notes


@pytest.mark.parametrize("nodata", [None, 0])
def test_zero_padding_does_not_hide_low_elevations(tmp_path, nodata):
    heights, _ = read_scene(write_scene(tmp_path, (VILLAGE + 20) * (COLUMNS > 112), nodata=nodata))
    np.testing.assert_allclose(heights[:, 113:], VILLAGE[:, 113:], atol=0.01)


@pytest.mark.parametrize(
    "dsm",
    [
        np.full((200, 200), 14, np.float32),
        VILLAGE[:128, :128] + 10,
        np.random.default_rng(0).uniform(12, 28, (512, 512)).astype(np.float32),
    ],
    ids=["roof", "stepped roof", "canopy"],
)
def test_roofs_and_canopies_stay_raised(tmp_path, dsm):
    heights, notes = read_scene(write_scene(tmp_path, dsm))
    np.testing.assert_array_equal(heights, dsm)
    assert "roof or canopy" in notes


def test_a_stated_kind_overrides_the_detection(tmp_path):
    heights, notes = read_scene(write_scene(tmp_path, VILLAGE + 20), dsm_kind="above_ground")
    np.testing.assert_array_equal(heights, VILLAGE + 20)
    assert not notes


@pytest.mark.parametrize("sibling_ground, expected", [(0, 20), (22, 0)])
def test_an_ambiguous_tile_has_the_kind_of_its_directory(tmp_path, sibling_ground, expected):
    for index in range(6):
        write_raster(tmp_path / f"dsm/{index}.tif", VILLAGE[:64, :64] + sibling_ground)
    heights, notes = read_scene(write_scene(tmp_path, np.full((64, 64), 20, np.float32)))
    np.testing.assert_allclose(heights, expected, atol=1e-4)
    assert "roof or canopy" not in notes


@pytest.mark.parametrize("factor", [0.2, 5, 100])
@pytest.mark.parametrize("kind, terrain", [("above_ground", 0), ("absolute", 300)])
def test_an_undeclared_wrong_unit_is_refused_until_stated(tmp_path, factor, kind, terrain):
    scene = write_scene(tmp_path, (VILLAGE + terrain) * factor)
    with pytest.raises(InputError, match=r"another unit.*--dsm-scale"):
        read_scene(scene, height=kind)
    heights, _ = read_scene(scene, height=kind, dsm_scale=1 / factor)
    np.testing.assert_allclose(heights, VILLAGE, atol=1e-3)


@pytest.mark.parametrize("amplitude", [0, 0.1, 2])
def test_lakes_fields_and_scrub_are_accepted(tmp_path, amplitude):
    dsm = np.random.default_rng(0).uniform(0, amplitude, VILLAGE.shape).astype(np.float32)
    heights, notes = read_scene(write_scene(tmp_path, dsm))
    np.testing.assert_array_equal(heights, dsm)
    assert not notes


def test_gaps_are_measured_over_valid_image_pixels(tmp_path):
    dsm = np.where(COLUMNS < 40, VILLAGE, np.nan)
    with pytest.raises(InputError, match=r"nodata or absent over 92%.*--height none"):
        read_scene(write_scene(tmp_path, dsm))
    for width, expected in ((40, ""), (80, "no heights for 50%")):
        image = np.uint8(np.stack([90 * (width > COLUMNS)] * 3))
        _, notes = read_scene(write_scene(tmp_path, dsm, image=image))
        assert expected in notes if expected else not notes


@pytest.mark.parametrize("kind", ["absolute", "above_ground"])
def test_a_dtm_on_another_grid_and_in_feet_is_subtracted(tmp_path, kind):
    expected = np.float32(15 * (COLUMNS > 60))  # Too wide for the ground filter.
    coarse_terrain = HILL.reshape(128, 4, 128, 4).mean((1, 3)) / 0.3048
    grid = GRID["transform"] * Affine.scale(4)
    dtm = write_heights(tmp_path / "dtm.tif", coarse_terrain, {"units": ["ft"]}, transform=grid)
    heights, notes = read_scene(write_scene(tmp_path, HILL + expected, dtm), height=kind)
    np.testing.assert_allclose(heights[2:-2, 2:-2], expected[2:-2, 2:-2], atol=0.01)
    assert not notes


@pytest.mark.parametrize(
    "dsm, dtm, expected_note",
    [
        (HILL + VILLAGE, np.where(COLUMNS < 200, np.nan, HILL), ""),
        (HILL + VILLAGE, HILL * (COLUMNS > 200), ""),
        (HILL + VILLAGE, HILL * np.nan, "only nodata"),
        (HILL + VILLAGE, HILL - 48, "same vertical datum"),
        (HILL + VILLAGE, HILL + 48, "same vertical datum"),
        (VILLAGE, HILL, "already height above ground"),
    ],
)
def test_an_unusable_dtm_is_not_subtracted(tmp_path, dsm, dtm, expected_note):
    scene = write_scene(tmp_path, dsm, write_raster(tmp_path / "dtm.tif", dtm))
    heights, notes = read_scene(scene, height="absolute")
    assert np.abs(heights - VILLAGE).mean() < 0.05
    assert expected_note in notes if expected_note else not notes


def test_the_ground_window_is_converted_to_the_pixel_size(tmp_path):
    scene = write_scene(tmp_path, make_building_heights() + 250)
    heights, _ = read_scene(scene, height="absolute", ground_window=100, pixel_metres=1)
    np.testing.assert_allclose(heights, make_building_heights(), atol=0.01)


@pytest.mark.parametrize(
    "grounds, expected_kind",
    [((0, 0, 30), "above_ground"), ((0, 30, 900), "absolute"), ((0, 0, 0), "above_ground")],
)
def test_a_training_set_may_mix_kinds_and_units(tmp_path, grounds, expected_kind):
    units = [("m", 1), ("ft", 0.3048), ("cm", 0.01)]
    scenes = [
        write_scene(tmp_path, (VILLAGE + ground) / size, name=unit, properties={"units": [unit]})
        for ground, (unit, size) in zip(grounds, units, strict=True)
    ]
    bands, _ = survey_height(Bands(**RGB, pixel_metres=0.5), scenes, "auto")
    assert (bands.height, bands.height_unit, bands.height_scale) == (expected_kind, "m", 2.75)
    for scene in scenes:
        np.testing.assert_allclose(read_scene(scene, **asdict(bands))[0], VILLAGE, atol=0.01)


def test_the_survey_measures_heights_above_the_dtm(tmp_path):
    dtm = write_raster(tmp_path / "dtm.tif", HILL)
    scene = write_scene(tmp_path, HILL + 20 * np.float32(COLUMNS > 60), dtm)
    bands, notes = survey_height(Bands(**RGB, pixel_metres=0.5), [scene], "auto")
    assert (bands.height, bands.height_scale) == ("absolute", 5)
    assert notes == ["Heights are elevations, less the DTM."]


def test_a_wide_tile_of_unknown_kind_is_refused(tmp_path):
    field = np.float32(20 + 0.001 * COLUMNS[:256, :256])
    with pytest.raises(InputError, match="State which with --height"):
        read_scene(write_scene(tmp_path, field))
