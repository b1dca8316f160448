"""Areas of interest and adjacent tiles, compared with the map of the whole scene."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import GRID, read_raster, write_raster
from rasterio.control import GroundControlPoint
from rasterio.features import geometry_mask
from rasterio.transform import from_gcps
from rasterio.warp import transform_geom
from rasterio.windows import from_bounds

from mmseg_diff import apis
from mmseg_diff.errors import FileError, InputError
from mmseg_diff.geo.image import ImageReader
from mmseg_diff.mapping import plan

pyogrio = pytest.importorskip("pyogrio")
TRIANGLE = [(70.3, 60.2), (120.6, 75.1), (90.2, 110.7)]


@pytest.fixture(scope="module")
def model(training_artifacts):
    model = apis.load_model(training_artifacts.model)
    model.segmentor.test_cfg = {"crop_size": 64, "batch_size": 1}  # A scene has several blocks.
    return model


@pytest.fixture
def layers(training_artifacts, tmp_path, monkeypatch):
    """The arrays of a scene, whose files are images/whole.tif and so on."""
    monkeypatch.chdir(tmp_path)
    layers = {}
    for kind in ("images", "dsm", "labels"):
        layers[kind] = read_raster(training_artifacts.data / f"val/{kind}/district3.tif")
        write_raster(Path(kind, "whole.tif"), layers[kind])
    return layers


def write_tiles(layers, transform=GRID["transform"]):
    for kind, values in layers.items():
        for top, bottom in pairwise([0, 70, 160]):
            for left, right in pairwise([0, 50, 110, 160]):
                path = Path("survey", kind, f"{top}_{left}.tif")
                grid = transform * Affine.translation(left, top)
                write_raster(path, values[:, top:bottom, left:right], transform=grid)


def write_features(name, *geometries, transform=GRID["transform"]):
    """Write a point or rings, given in pixels, as GeoJSON in longitude and latitude."""
    shapes = [
        {"type": "Polygon", "coordinates": [[transform * point for point in [*ring, ring[0]]]]}
        if len(ring) > 1
        else {"type": "Point", "coordinates": transform * ring[0]}
        for ring in geometries
    ]
    features = [
        {"type": "Feature", "properties": {"class": "water"}, "geometry": geometry}
        for geometry in transform_geom(GRID["crs"], "EPSG:4326", shapes)
    ]
    Path(name).write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return shapes


def read_part(path, part_path):
    """Read the extent of ``part_path`` from ``path``."""
    with rasterio.open(path) as whole, rasterio.open(part_path) as part:
        return whole.read(window=from_bounds(*part.bounds, whole.transform).round())


@pytest.mark.parametrize("scale", [1, 0.7, 1.3])
def test_an_area_has_the_probabilities_of_the_whole_scene(model, layers, scale):
    transform = GRID["transform"] * Affine.scale(scale)
    for kind, values in layers.items():
        write_raster(Path(kind, "whole.tif"), values, transform=transform)
    corner = [(150.2, 150.2), (170, 150.2), (170, 173.1)]
    shapes = write_features("area.geojson", TRIANGLE, corner, transform=transform)
    apis.predict(model, "images/whole.tif", "whole.tif", probabilities="whole_p.tif")
    report = apis.predict(
        model, "images/whole.tif", "map.tif", area="area.geojson", probabilities="p.tif"
    )
    with rasterio.open("map.tif") as raster:
        assert raster.shape == (100, 90)
        assert raster.transform.almost_equals(transform * Affine.translation(70, 60))
        is_inside = geometry_mask(shapes, raster.shape, raster.transform, invert=True)
        np.testing.assert_array_equal(raster.read(1) != 255, is_inside)
    assert report.pixels.sum() == is_inside.sum()
    expected = np.where(is_inside, read_part("whole_p.tif", "p.tif"), np.nan)
    np.testing.assert_allclose(read_raster("p.tif"), expected, atol=0.02)


def test_an_area_reads_only_its_windows_and_counts_in_the_signature(model, layers, monkeypatch):
    windows, read = [], ImageReader.read
    monkeypatch.setattr(ImageReader, "read", lambda *a: windows.append(a[1]) or read(*a))
    write_features("area.geojson", [(2, 2), (30, 2), (30, 30)])
    apis.predict(model, "images/whole.tif", "map.tif", area="area.geojson")
    assert rasterio.windows.union(windows).flatten() == (0, 0, 64, 64)
    assert apis.predict(model, "images/whole.tif", "map.tif", area="area.geojson").skipped
    write_features("area.geojson", TRIANGLE)
    with pytest.raises(InputError, match="was not made from"):
        apis.predict(model, "images/whole.tif", "map.tif", area="area.geojson")


def test_an_area_skips_the_tiles_that_it_misses(model, layers):
    write_tiles(layers)
    write_features("area.geojson", [(10, 10), (80, 10), (80, 40)])
    report = apis.predict(model, "survey", "maps", area="area.geojson")
    assert report.written == [Path("maps/0_0.tif"), Path("maps/0_50.tif")]
    joined = apis.predict(model, "survey", "joined.tif", area="area.geojson")
    np.testing.assert_allclose(report.pixels, joined.pixels, atol=3)
    write_features("area.geojson", [(200, 10), (280, 10), (280, 40)])
    for source in ("survey", "images/whole.tif"):
        with pytest.raises(FileError, match=r"area\.geojson .* covers none of"):
            apis.predict(model, source, "other", area="area.geojson")


def test_joined_tiles_give_the_map_and_polygons_of_the_uncut_scene(model, layers):
    write_tiles(layers)
    for source, name in (("images/whole.tif", "whole"), ("survey", "joined")):
        apis.predict(model, source, f"{name}.tif", vector=f"{name}.gpkg")
    np.testing.assert_array_equal(read_raster("joined.tif"), read_raster("whole.tif"))
    actual, expected = (pyogrio.raw.read(f"{name}.gpkg")[2] for name in ("joined", "whole"))
    assert sorted(actual) == sorted(expected)
    assert apis.predict(model, "survey", "joined.tif").skipped
    Path("survey/images/0_50.tif").unlink()
    with pytest.raises(InputError, match="was not made from"):
        apis.predict(model, "survey", "joined.tif")
    is_nodata = apis.predict(model, "survey", dsm="dsm/whole.tif") == 255
    assert is_nodata[:70, 50:110].all() and is_nodata.sum() == 70 * 60


@pytest.mark.parametrize("batch_side, scale", [(100, 1), (8192, 0.7)])
def test_each_tile_has_its_part_of_the_uncut_map(model, layers, monkeypatch, batch_side, scale):
    monkeypatch.setattr(plan, "_BATCH_SIDE", batch_side)
    transform = GRID["transform"] * Affine.scale(scale)
    for kind, values in layers.items():
        write_raster(Path(kind, "whole.tif"), values, transform=transform)
    write_tiles(layers, transform)
    apis.predict(model, "images/whole.tif", "whole.tif")
    paths = apis.predict(model, "survey", "maps").written
    Path("maps/70_50.tif").unlink()
    assert apis.predict(model, "survey", "maps").written == [Path("maps/70_50.tif")]
    assert len(paths) == 6
    for path in paths:
        assert (read_raster(path) == read_part("whole.tif", path)).mean() > 0.999


@pytest.mark.parametrize("kind", ["images", "dsm"])
def test_a_truncated_tile_fails_alone_in_a_directory_and_fails_a_joined_map(model, layers, kind):
    write_tiles(layers)
    content = (path := Path("survey", kind, "70_50.tif")).read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(apis.MappingError, match=r"(?s)1 of 6 .*70_50\.tif is truncated"):
        apis.predict(model, "survey", "maps")
    with pytest.raises(InputError, match=r"70_50\.tif is truncated"):
        apis.predict(model, "survey", "joined.tif")
    assert not Path("joined.tif").exists()
    path.write_bytes(content)
    assert apis.predict(model, "survey", "maps").written == [Path("maps/70_50.tif")]


def test_guidance_applies_to_joined_tiles_separate_tiles_and_an_area(model, layers):
    layers["labels"][:, 60:100, 70:110] = 1
    write_raster(Path("labels/whole.tif"), layers["labels"])
    write_tiles(layers)
    write_features("marks.geojson", [(95.5, 80.5)])
    write_features("area.geojson", TRIANGLE)
    calls = {
        "whole.tif": dict(images="images/whole.tif", prior="labels"),
        "joined.tif": dict(images="survey", prior="survey/labels"),
        "area.tif": dict(images="images/whole.tif", prior="labels/whole.tif", area="area.geojson"),
        "maps": dict(images="survey", prior="labels/whole.tif"),
    }
    for out, options in calls.items():
        changes = f"changes/{out.replace('.tif', '.gpkg')}"
        report = apis.predict(
            model, out=out, corrections="marks.geojson", changes=changes, **options
        )
        for path in report.written:
            actual, expected = read_raster(path), read_part("whole.tif", path)
            assert (actual == expected)[actual != 255].mean() > 0.99
    assert read_raster("area.tif")[0, 80 - 60, 95 - 70] == report.classes.index("water")
    whole, joined, area = (
        pyogrio.raw.read(f"changes/{name}.gpkg")[3][2].sum() for name in ("whole", "joined", "area")
    )
    assert 0 < area < whole == pytest.approx(joined)


def test_bands_choose_the_models_input(model, layers):
    expected = apis.predict(model, "images/whole.tif")
    infrared = 255 - layers["images"][:1]
    write_raster(Path("images/whole.tif"), np.vstack([infrared, layers["images"][::-1]]))
    with pytest.raises(InputError, match=r"has 4 bands.*--bands 1 2 3"):
        apis.predict(model, "images/whole.tif")
    np.testing.assert_array_equal(apis.predict(model, "images", bands=[4, 3, 2]), expected)
    with apis.MapSession(model, "images/whole.tif", bands=[4, 3, 2]) as session:
        assert (session.read() == expected).mean() > 0.999
    for bands, message in (([1, 2], "3 optical"), ([0, 1, 2], "from 1"), ([1, 2, 5], "no band 5")):
        with pytest.raises(InputError, match=message):
            apis.predict(model, "images/whole.tif", bands=bands)


def test_arrays_give_the_map_of_their_files(model, layers):
    apis.predict(model, "images/whole.tif", "map.tif")
    expected, image, dsm = read_raster("map.tif")[0], layers["images"], layers["dsm"]
    for pixels, heights in ((image, dsm), (image.transpose(1, 2, 0), dsm[0])):
        np.testing.assert_array_equal(apis.predict(model, pixels, dsm=heights), expected)
    masked = np.ma.masked_array(image, np.indices(image.shape)[1] < 9)
    assert (apis.predict(model, masked, dsm=dsm) == 255).sum() == 9 * 160
    with pytest.raises(InputError, match="Pass dsm"):
        apis.predict(model, image)
    with pytest.raises(InputError, match="the dsm array is 160 x 50 px but the image array"):
        apis.predict(model, image, dsm=dsm[:, :50])


def test_loaded_models_match_their_file_and_are_not_modified(training_artifacts, layers):
    from mmseg.apis import init_model

    path = shutil.copy(training_artifacts.model, "model.pth")
    expected = apis.predict(path, "images/whole.tif", "map.tif", device="cpu").written[0]
    loaded = apis.load_model(path, device="cpu")
    assert apis.predict(loaded, "images/whole.tif", "map.tif", batch_size=3).skipped
    assert loaded.segmentor.test_cfg.batch_size is None
    stock = init_model(str(training_artifacts.config), path, "cpu")
    np.testing.assert_array_equal(apis.predict(stock, "images"), read_raster(expected)[0])
    with pytest.raises(InputError, match="training mode"):
        apis.predict(stock.train(), "images")


def test_a_tile_on_another_grid_is_named_and_mapped_alone(model, layers, caplog):
    write_tiles(layers)
    for kind in ("images", "dsm"):
        with rasterio.open(f"survey/{kind}/70_110.tif", "r+") as raster:
            raster.transform *= Affine.translation(0.5, 0)
    with pytest.raises(FileError, match=r"70_110\.tif .* is not on the pixel grid"):
        apis.predict(model, "survey", "joined.tif")
    apis.predict(model, "survey", "maps")
    assert "70_110.tif, are mapped without their neighbours" in caplog.text
    expected = apis.predict(model, "survey/images/70_110.tif")
    np.testing.assert_array_equal(read_raster("maps/70_110.tif")[0], expected)


def test_an_area_keeps_control_points_and_undeclared_fill(model, layers):
    image = layers["images"].copy()
    image[:, :, :75] = 0
    corners = [(0, 0), (160, 0), (0, 160)]
    points = [GroundControlPoint(y, x, *GRID["transform"] * (x, y)) for x, y in corners]
    write_raster(Path("images/whole.tif"), image, False, gcps=points, crs=GRID["crs"])
    write_features("area.geojson", TRIANGLE)
    apis.predict(model, "images", "map.tif", area="area.geojson")
    with rasterio.open("map.tif") as raster:
        assert from_gcps(raster.gcps[0]).almost_equals(
            GRID["transform"] * Affine.translation(70, 60)
        )
        assert (raster.read(1)[:, :5] == 255).all() and (raster.read(1)[:, 5] != 255).any()
