"""Polygon labels: the class attribute, the labelled ground, and the spatial index."""

import numpy as np
import pyogrio.raw
import pytest
import shapely
from affine import Affine
from helpers import GRID, make_noise_image, write_raster
from rasterio.control import GroundControlPoint
from rasterio.features import rasterize
from rasterio.warp import transform as transform_points

from mmseg_diff.geo.labels.polygon_index import PolygonIndex
from mmseg_diff.geo.labels.reader import open_labels
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.windows import get_full_window
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.legend import survey_legend

BOXES = [shapely.box(x, y, x + 6, y + 6) for x in range(2, 60, 16) for y in range(2, 48, 12)]
MASK = rasterize(BOXES, (48, 64), dtype="uint8")


def write_polygons(path, shapes, columns=None, grid=GRID, **options):
    """Write ``shapes``, which are in pixels of ``grid``, with ``columns`` repeated to fit."""
    crs = "EPSG:4326"
    shapes = shapely.transform(
        shapes,
        lambda xy: np.transpose(transform_points(grid["crs"], crs, *grid["transform"] * xy.T)),
    )
    columns = columns or {}
    values = [np.resize(column, len(shapes)) for column in columns.values()]
    pyogrio.raw.write(
        path,
        shapely.to_wkb(shapes),
        values,
        list(columns),
        geometry_type="Unknown",
        crs=crs,
        **options,
    )
    return path


def decode_label(path, attribute=None, table=None, profile=GRID, **options):
    legend, _ = survey_legend([path], table, attribute)
    image = open_raster(write_raster(path.with_name("i.tif"), make_noise_image(), **profile))
    labels = open_labels(Scene("a", image.name, label=path, **options), image, legend)
    return legend, labels.read(get_full_window(image.shape)), " ".join(labels.list_notes())


@pytest.mark.parametrize("has_table", [False, True])
@pytest.mark.parametrize(
    "columns",
    [
        {"osm_id": range(16)},
        {"checked": [0, 1]},
        {"floors": [1, 2], "type": ["way", "area"]},
        {"type": ["house", "garage"], "source": ["survey", "import"]},
        {"label": [f"B{index}" for index in range(16)]},
        {"class": ["school", "", "", "church", ""]},
    ],
)
def test_footprint_attributes_are_not_classes(tmp_path, columns, has_table):
    (table := tmp_path / "classes.csv").write_text("value,name\n0,other\n1,roof")
    path = write_polygons(tmp_path / "l.gpkg", BOXES, columns)
    np.testing.assert_array_equal(decode_label(path, table=table if has_table else None)[1], MASK)


@pytest.mark.parametrize(
    "name, codes",
    [
        ("ClassValue", [3, 7]),
        ("note", ["building", "tree"]),
        ("type", ["greenhouse", "solar"]),
        ("type", ["building", "solar panel"]),
        ("name", ["maize", "wheat"]),
    ],
)
def test_a_class_attribute_is_chosen_unless_overruled(tmp_path, name, codes):
    path = write_polygons(tmp_path / "l.gpkg", BOXES, {"checked": [0, 0, 1], name: codes})
    expected = rasterize(zip(BOXES, [0, 1] * 8, strict=True), (48, 64), fill=IGNORE, dtype="uint8")
    np.testing.assert_array_equal(decode_label(path)[1], expected)
    np.testing.assert_array_equal(decode_label(path, "none")[1], MASK)


@pytest.mark.parametrize("fill_value", [255, -9999])
def test_a_fill_value_is_no_polygon_class(tmp_path, fill_value):
    path = write_polygons(tmp_path / "l.gpkg", BOXES, {"class": [1, 2, fill_value]})
    legend, actual, _ = decode_label(path)
    assert legend.values == (1, 2) and actual[4:30:12, 4].tolist() == [0, 1, IGNORE]


def test_footprints_and_masks_share_a_legend(tmp_path):
    paths = [
        write_polygons(tmp_path / "a.gpkg", BOXES, {"type": ["solar"]}),
        write_raster(tmp_path / "b.tif", MASK * 255),
        write_polygons(tmp_path / "empty.gpkg", np.array([], object)),
    ]
    legend, _ = survey_legend(paths)
    assert legend.classes == ("background", "solar")
    image = open_raster(paths[1])
    for path, expected in zip(paths, (MASK, MASK, 0 * MASK), strict=True):
        labels = open_labels(Scene("a", image.name, label=path), image, legend)
        np.testing.assert_array_equal(labels.read(get_full_window(image.shape)), expected)


def test_kml_placemarks_are_footprints(tmp_path):
    path = write_polygons(tmp_path / "l.kml", BOXES, driver="KML")
    np.testing.assert_array_equal(decode_label(path)[1], MASK)


def test_lines_and_points_are_reported(tmp_path):
    shapes = [*BOXES[:2], *shapely.boundary(BOXES[2:4]), shapely.Point(1, 1)]
    names = ["building", "tree", "road", "road", "pole"]
    notes = decode_label(write_polygons(tmp_path / "l.gpkg", shapes, {"class": names}))[2]
    assert "left out 2 lines and 1 point of 'road', 'pole'" in notes


@pytest.mark.parametrize("offsets, expected", [((64, 200), IGNORE), ((-200, 200), 0)])
def test_only_a_scene_within_the_extent_is_background(tmp_path, offsets, expected):
    path = write_polygons(tmp_path / "l.gpkg", [shapely.box(x, 0, x + 9, 9) for x in offsets])
    _, actual, notes = decode_label(path, shared_label=True)
    assert (actual == expected).all() and ("outside the extent" in notes) == bool(expected)


def test_the_labelled_area_limits_polygons_and_rasters(tmp_path):
    area = write_polygons(tmp_path / "area.geojson", [shapely.box(-9, -9, 30, 99)])
    distant_path = write_polygons(tmp_path / "l.fgb", [shapely.box(200, 0, 209, 9)])
    for path, label in ((distant_path, 0 * MASK), (write_raster(tmp_path / "l.tif", MASK), MASK)):
        actual = decode_label(path, shared_label=True, labelled_area=area)[1]
        np.testing.assert_array_equal(actual, np.where(np.arange(64) < 30, label, IGNORE))


def test_polygons_cross_the_antimeridian(tmp_path):
    (x,), (y,) = transform_points("EPSG:4326", "EPSG:32660", [180], [10])
    grid = {"crs": "EPSG:32660", "transform": Affine(1, 0, x - 21, 0, -1, y)}
    path = write_polygons(tmp_path / "l.gpkg", BOXES, grid=grid)
    np.testing.assert_array_equal(decode_label(path, profile=grid)[1], MASK)


def test_polygons_follow_control_points(tmp_path):
    gcps = [
        GroundControlPoint(48 - row, 64 - column, *GRID["transform"] * (column, row))
        for row in (0, 48)
        for column in (0, 64)
    ]
    profile = {"georeferenced": False, "gcps": gcps, "crs": GRID["crs"]}
    actual = decode_label(write_polygons(tmp_path / "l.gpkg", BOXES), profile=profile)[1]
    np.testing.assert_array_equal(actual, MASK[::-1, ::-1])


def test_a_query_of_a_huge_polygon_is_small_and_exact():
    angles = np.linspace(0, 2 * np.pi, 20_000, endpoint=False)
    radii = 1000 + 20 * np.sin(300 * angles)
    shell = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])
    holes = [shapely.box(x, y, x + 5, y + 5) for x in range(480, 600, 9) for y in range(0, 400, 9)]
    polygon = shapely.Polygon(shell, [shell / 4, *(hole.exterior for hole in holes)])
    index = PolygonIndex(np.array([polygon]))
    for left, top in [(970, -30), (-740, 680), (220, -30), (500, 300), (-600, 0)]:
        _, shapes = index.query([(left, top, left + 64, top + 64)])
        assert shapely.get_num_coordinates(shapes).sum() < 2000
        actual, expected = (
            rasterize(polygons, (64, 64), transform=Affine.translation(left, top))
            for polygons in (shapes, [polygon])
        )
        np.testing.assert_array_equal(actual, expected)
