import json
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import rasterio
from helpers import GRID, read_raster, write_raster
from rasterio.control import GroundControlPoint
from rasterio.transform import from_origin
from rasterio.warp import transform as transform_points

from mmseg_diff.errors import FileError
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.measure import measure_pixel_area
from mmseg_diff.geo.raster.sources import compute_fingerprint
from mmseg_diff.geo.vector_files import alias_vector_path
from mmseg_diff.geo.writers.polygons import write_polygons
from mmseg_diff.geo.writers.rasters import create_class_raster
from mmseg_diff.geo.writers.signatures import build_signature_tags, is_complete, read_signature

LEGEND = Legend(["road", "roof"], [(9, 9, 9), (200, 0, 0)])
CLASSES = np.random.default_rng(0).integers(2, size=(12, 12), dtype=np.uint8)
IMPOSSIBLE_GRIDS = [
    dict(crs='LOCAL_CS["site",UNIT["metre",1]]'),
    dict(crs="EPSG:4326"),
    dict(crs="EPSG:4326", transform=from_origin(0, 12, 1, 1)),
    dict(transform=from_origin(8, 49, 1e-5, 1e-5)),
    dict(transform=from_origin(1e9, 1e9, 1, 1)),
]


@pytest.fixture
def pyogrio():
    pytest.importorskip("shapely")
    return pytest.importorskip("pyogrio")


def read_polygons(path):
    import pyogrio.raw
    import shapely

    with alias_vector_path(path) as alias:
        metadata, _, geometries, (*_, areas) = pyogrio.raw.read(alias)
    return shapely.total_bounds(shapely.from_wkb(geometries)), areas, metadata["crs"]


@contextmanager
def limit_file_size(byte_count):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write_class_map(image_path, path):
    with open_raster(image_path) as image, create_class_raster(path, image, LEGEND) as raster:
        for row in range(0, image.height, 100):
            window = ((row, min(row + 100, image.height)), (0, image.width))
            raster.write(image.read(window=window), window=window)


@pytest.mark.parametrize("grid", IMPOSSIBLE_GRIDS)
def test_a_map_that_is_not_on_the_globe_has_no_areas_and_keeps_its_coordinates(
    tmp_path, pyogrio, grid
):
    map_path = write_raster(tmp_path / "map.tif", CLASSES, **grid)
    assert measure_pixel_area(open_raster(map_path)) is None
    for name in ("v.geojson", "v.gpkg"):
        write_polygons(map_path, tmp_path / name, LEGEND)
        bounds, areas, _ = read_polygons(tmp_path / name)
        np.testing.assert_allclose(bounds, open_raster(map_path).bounds)
        assert all(area is None or np.isnan(area) for area in areas)


@pytest.mark.parametrize(
    "crs, longitude, latitude",
    [("EPSG:32760", 180, -16.8), ("EPSG:3031", 0, -90), ("EPSG:32632", 9, 48)],
)
def test_the_pixel_area_is_continuous_at_the_antimeridian_and_the_pole(
    tmp_path, crs, longitude, latitude
):
    (x,), (y,) = transform_points("EPSG:4326", crs, [longitude], [latitude])
    path = write_raster(
        tmp_path / "a.tif", CLASSES, crs=crs, transform=from_origin(x - 6.5, y + 6.5, 1, 1)
    )
    # EPSG:3031 has a scale factor of 0.9728 at the pole, and the sphere is 0.9% smaller there.
    expected = 0.991 / 0.9728**2 if latitude == -90 else 1
    assert measure_pixel_area(open_raster(path)) == pytest.approx(expected, rel=2e-3)


def test_geojson_is_cut_at_the_antimeridian(tmp_path, pyogrio):
    (x,), (y,) = transform_points("EPSG:4326", "EPSG:32760", [180], [-16.8])
    grid = dict(crs="EPSG:32760", transform=from_origin(x - 6, y, 1, 1))
    write_polygons(
        write_raster(tmp_path / "map.tif", CLASSES * 0, **grid), tmp_path / "v.geojson", LEGEND
    )
    (feature,) = json.loads((tmp_path / "v.geojson").read_text())["features"]
    widths = [np.ptp(part[0], axis=0)[0] for part in feature["geometry"]["coordinates"]]
    assert len(widths) == 2 and max(widths) < 1e-4 and feature["properties"]["area_m2"] == 144


@pytest.mark.parametrize("name", ["v.gpkg", "v.geojson", "v.shp", "v.kml"])
def test_a_map_of_nodata_gives_a_complete_empty_layer(tmp_path, pyogrio, name):
    map_path = write_raster(tmp_path / "map.tif", np.full((2, 2), 255, np.uint8))
    write_polygons(map_path, tmp_path / name, LEGEND)
    assert pyogrio.read_info(tmp_path / name)["features"] == 0 and is_complete(tmp_path / name)


def test_polygons_follow_control_points(tmp_path, pyogrio):
    points = [
        GroundControlPoint(row, column, *GRID["transform"] * (column, row))
        for row in (0, 12)
        for column in (0, 8)
    ]
    image = write_raster(tmp_path / "a.tif", CLASSES[:, :8], False, gcps=points, crs=GRID["crs"])
    write_class_map(image, tmp_path / "map.tif")
    write_polygons(tmp_path / "map.tif", tmp_path / "v.gpkg", LEGEND)
    bounds, areas, crs = read_polygons(tmp_path / "v.gpkg")
    np.testing.assert_allclose(bounds, [500_000, 5_399_994, 500_004, 5_400_000], atol=1e-3, rtol=0)
    assert crs == GRID["crs"] and areas.sum() == pytest.approx(24)


@pytest.mark.parametrize("stem", ["a!b", "a;b", "a?b#c%20", "zip:a", "d!e;f/b"])
def test_uri_syntax_in_an_output_path_is_literal(tmp_path, pyogrio, monkeypatch, stem):
    image = write_raster(tmp_path / "image.tif", CLASSES)
    monkeypatch.chdir(tmp_path)
    for suffix, map_suffix in ((".gpkg", ".tif"), (".geojson", ".png")):
        path, unrelated_path = tmp_path / f"{stem}{suffix}", tmp_path / f"b{suffix}"
        unrelated_path.write_text("unrelated")
        map_path = path.with_suffix(map_suffix)
        write_class_map(image, map_path.relative_to(tmp_path))
        write_polygons(map_path.relative_to(tmp_path), path.relative_to(tmp_path), LEGEND, "abc")
        assert read_polygons(path)[1].sum() == 36 and read_signature(path) == "abc"
        assert unrelated_path.read_text() == "unrelated"


@pytest.mark.skipif(sys.platform == "win32", reason="RLIMIT_FSIZE is a POSIX limit")
@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".kml", ".gml", ".csv", ".png", ".tif"])
def test_a_full_disk_publishes_no_partial_file(tmp_path, pyogrio, suffix):
    is_raster = suffix in (".png", ".tif")
    classes = np.kron(CLASSES, np.ones((45, 45), np.uint8)) if is_raster else CLASSES
    image = write_raster(tmp_path / "image.tif", classes)

    def write_output(path):
        return write_class_map(image, path) if is_raster else write_polygons(image, path, LEGEND)

    write_output(reference := tmp_path / f"reference{suffix}")
    # A raster's largest file is its scratch file, with nine uncompressed tiles.
    size = 9 * 256 * 256 if is_raster else reference.stat().st_size
    for limit in (100, size // 3, size * 2 // 3, size * 9 // 10, size - 3):
        with pytest.raises(FileError, match="could not be written"), limit_file_size(limit):
            write_output(tmp_path / f"out/a{suffix}")
        assert not list((tmp_path / "out").iterdir())
    assert is_complete(reference)
    if is_raster:
        np.testing.assert_array_equal(read_raster(reference)[0], classes)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
@pytest.mark.parametrize("georeferenced", [False, True])
def test_cached_statistics_do_not_change_the_fingerprint(tmp_path, name, georeferenced):
    path = write_raster(tmp_path / name, [CLASSES] * 3, georeferenced)
    expected = compute_fingerprint(None, [path])
    with rasterio.open(path) as raster:
        raster.stats()
    assert "STATISTICS_MEAN" in (tmp_path / f"{name}.aux.xml").read_text()
    assert compute_fingerprint(None, [path]) == expected


def test_a_png_map_has_its_exact_signature_and_needs_its_sidecar(tmp_path):
    image, path = open_raster(write_raster(tmp_path / "a.tif", CLASSES)), tmp_path / "map.png"
    for signature in map(str, range(12)):  # Some checksums start with a letter.
        with create_class_raster(path, image, LEGEND) as raster:
            raster.update_tags(**build_signature_tags(signature))
        assert read_signature(path) == signature
    with open_raster(path) as raster:
        assert (raster.crs, raster.nodata) == (GRID["crs"], 255) and is_complete(path)
        assert raster.colormap(1)[1] == (200, 0, 0, 255)
    (tmp_path / "map.png.aux.xml").unlink()
    assert not is_complete(path)


def test_each_georeferencing_sidecar_changes_the_fingerprint(tmp_path):
    path = write_raster(tmp_path / "a.png", CLASSES, False)
    fingerprints = {compute_fingerprint(None, [path])}
    for name, text in [
        ("a.pgw", "1\n0\n0\n-1\n5\n5\n"),
        ("a.png.aux.xml", "<PAMDataset><SRS>EPSG:2154</SRS></PAMDataset>"),
        ("a.png.aux.xml", "<PAMDataset><SRS>EPSG:32632</SRS></PAMDataset>"),
    ]:
        (tmp_path / name).write_text(text)
        fingerprints.add(compute_fingerprint(None, [path]))
    assert len(fingerprints) == 4


@pytest.mark.skipif(sys.platform == "win32", reason="RLIMIT_FSIZE is a POSIX limit")
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_full_disk_publishes_no_part_of_a_small_raster(tmp_path, name):
    image = write_raster(tmp_path / "image.tif", CLASSES)
    write_class_map(image, tmp_path / name)
    for limit in (100, (tmp_path / name).stat().st_size - 3):
        with pytest.raises(FileError, match="could not be written"), limit_file_size(limit):
            write_class_map(image, tmp_path / "out" / name)
        assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(
    "grid",
    [
        {},
        GRID,
        # GeoTIFF has no keys for this CRS, so GDAL stores it in the sidecar.
        GRID | {"crs": "+proj=ob_tran +o_proj=longlat +o_lat_p=40 +lon_0=10 +R=6371000"},
        {
            "gcps": [GroundControlPoint(y, x, 9 + x, 9 - y) for y in (0, 9) for x in (0, 9)],
            "crs": GRID["crs"],
        },
    ],
)
def test_a_raster_is_the_same_through_memory_and_disk(tmp_path, monkeypatch, name, grid):
    image, descriptions = write_raster(tmp_path / "image.tif", CLASSES, False, **grid), []
    for side in (512, 0):
        monkeypatch.setattr("mmseg_diff.geo.writers.rasters._MAX_MEMORY_SIDE", side)
        write_class_map(image, path := tmp_path / str(side) / name)
        with rasterio.open(path) as raster:
            np.testing.assert_array_equal(raster.read(1), CLASSES)
            tags = raster.tags() | {"AREA_OR_POINT": None}
            points = [(point.row, point.col, point.x, point.y) for point in raster.gcps[0]]
            file_names = sorted(file.name for file in path.parent.iterdir())
            descriptions.append(
                [dict(raster.profile), tags, raster.colormap(1), points, raster.gcps[1], file_names]
            )
    assert descriptions[0] == descriptions[1]
