from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import shapely
from helpers import write_raster
from rasterio.features import rasterize, shapes
from rasterio.transform import from_origin
from scipy import ndimage

from mmseg_diff.errors import InputError
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.outlines import tracing
from mmseg_diff.geo.outlines.options import OutlineOptions, TraceSettings
from mmseg_diff.geo.raster.io import open_raster

NODATA = 255


@pytest.fixture
def trace_array(tmp_path, monkeypatch):
    """Return the polygons, values and confidences of an array, traced in short strips."""

    def trace(pixels, strip_rows=9, confidence=None, grid=None, **settings):
        monkeypatch.setattr(tracing, "_MAX_STRIP_PIXELS", strip_rows * pixels.shape[1])
        monkeypatch.setattr(tracing, "_MIN_STRIP_ROWS", 1)
        raster = open_raster(write_raster(tmp_path / "map.tif", pixels, **grid or {}))
        if confidence is not None:
            confidence = open_raster(write_raster(tmp_path / "confidence.tif", confidence))
        settings = TraceSettings(NODATA, **settings)
        batches = list(tracing.trace_outlines(raster, settings, tmp_path, confidence))
        return [np.concatenate(column) for column in zip(*batches, strict=True)]

    return trace


def make_random_map(seed, shape=(30, 36), sigma=None):
    """Odd seeds have nodata. A ``sigma`` of 0 gives many diagonal contacts."""
    sigma = (0, 1, 2.5)[seed % 3] if sigma is None else sigma
    scores = np.random.default_rng(seed).normal(size=(4, *shape))
    pixels = ndimage.gaussian_filter(scores, (0, sigma, sigma)).argmax(0).astype(np.uint8)
    return np.where((pixels == 3) & bool(seed % 2), np.uint8(NODATA), pixels)


def trace_with_gdal(pixels):
    regions = shapes(pixels, mask=pixels != NODATA)
    return [(shapely.geometry.shape(outline), value) for outline, value in regions]


def assert_exact_coverage(polygons, pixels):
    """Each edge has a neighbour with the same edge, or is on the border of the valid pixels."""
    assert shapely.is_valid(polygons).all()
    valid_mask = np.where(pixels == NODATA, pixels, 0)
    expected = shapely.MultiPolygon([polygon for polygon, _ in trace_with_gdal(valid_mask)])
    assert shapely.area(polygons).sum() == pytest.approx(expected.area, abs=1e-3)
    rings = shapely.get_rings(shapely.orient_polygons(polygons))
    edges = Counter(edge for ring in rings for edge in pairwise(ring.coords))
    unmatched = shapely.MultiLineString([edge for edge in edges if edge[::-1] not in edges])
    assert max(edges.values()) == 1 and unmatched.equals(expected.boundary)


@pytest.mark.parametrize("seed", range(6))
def test_exact_outlines_equal_gdals_for_any_strip_height(trace_array, seed):
    pixels = make_random_map(seed)
    polygons, values, _ = trace_array(pixels, (1, 4, 7, 30)[seed % 4], simplify=False)
    assert_exact_coverage(polygons, pixels)

    def describe_region(polygon, value):
        return shapely.normalize(polygon).simplify(0).wkt, int(value)

    expected = [describe_region(*region) for region in trace_with_gdal(pixels)]
    assert sorted(map(describe_region, polygons, values)) == sorted(expected)


def test_a_strip_border_adds_no_vertex_to_a_straight_edge(trace_array):
    pixels = np.zeros((20, 8), np.uint8)
    pixels[2:18, 2:6] = 1
    for simplify in (False, True):
        polygons, _, _ = trace_array(pixels, 6, simplify=simplify)
        assert sorted(shapely.get_num_coordinates(polygons)) == [5, 10]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "settings",
    [{}, {"min_pixels": 8}, {"squared_values": [0]}, {"squared_values": [0, 1], "min_pixels": 8}],
)
def test_generalised_outlines_are_a_valid_coverage(trace_array, seed, settings):
    pixels = make_random_map(seed, (24, 26))
    polygons, _, _ = trace_array(pixels, **settings)
    assert_exact_coverage(polygons, pixels)


def test_simplification_keeps_regions_and_areas_with_a_third_of_the_vertices(trace_array):
    pixels = make_random_map(0, (200, 200), sigma=7)
    polygons, values, _ = trace_array(pixels, 100)
    expected = [polygon for polygon, _ in trace_with_gdal(pixels)]
    vertex_count = shapely.get_num_coordinates(polygons).sum()
    assert len(polygons) == len(expected) and shapely.coverage_is_valid(polygons)
    assert vertex_count < shapely.get_num_coordinates(expected).sum() / 3
    areas = np.bincount(values, shapely.area(polygons))
    np.testing.assert_allclose(areas, np.bincount(pixels.ravel()), rtol=0.02)


@pytest.mark.parametrize("seed", range(6))
def test_only_a_region_without_neighbours_stays_below_the_minimum_area(trace_array, seed):
    pixels = make_random_map(seed)
    polygons, values, _ = trace_array(pixels, 3, simplify=False, min_pixels=12)
    island_sizes = np.bincount(ndimage.label(pixels != NODATA)[0].ravel())[1:]
    assert (shapely.area(polygons) < 12).sum() == (island_sizes < 12).sum()
    actual = rasterize(zip(polygons, values, strict=True), pixels.shape, NODATA)
    for polygon, value in trace_with_gdal(pixels):
        if polygon.area >= 12:
            assert (actual[rasterize([polygon], pixels.shape) == 1] == value).all()


def test_a_small_region_joins_the_neighbour_with_the_longest_shared_boundary(trace_array):
    pixels = np.zeros((10, 10), np.uint8)
    pixels[:, 7:], pixels[4:6, 7:9] = 1, 2
    polygons, values, _ = trace_array(pixels, 5, simplify=False, min_pixels=5)
    assert dict(zip(values, shapely.area(polygons), strict=True)) == {0: 70, 1: 30}


def test_simplification_does_not_shrink_a_polygon_below_the_minimum_area(trace_array):
    pixels = np.zeros((8, 8), np.uint8)
    pixels[3:5, 3:5] = 1
    assert shapely.area(trace_array(pixels)[0]).min() < 4
    assert shapely.area(trace_array(pixels, min_pixels=4)[0]).min() == 4


@pytest.mark.parametrize("angle, aspect", [(0, 1), (8, 1), (27, 1), (45, 1), (63, 1.5)])
def test_a_squared_building_has_its_true_corners_across_strips(trace_array, angle, aspect):
    footprint = shapely.box(20, 25, 60, 55).difference(shapely.box(42, 40, 70, 70))
    footprint = shapely.affinity.rotate(footprint, angle)
    in_pixels = shapely.affinity.scale(footprint, 1 / aspect, 1, origin=(0, 0))
    pixels = rasterize([in_pixels], (80, 80), dtype="uint8")
    pixels[:, :30][pixels[:, :30] == 0] = 2
    grid = {"transform": from_origin(500_000, 5_400_000, aspect, 1)}
    polygons, values, _ = trace_array(pixels, 20, grid=grid, squared_values=[1])
    assert_exact_coverage(polygons, pixels)
    (actual,) = polygons[values == 1]
    actual = shapely.affinity.scale(actual, aspect, 1, origin=(0, 0)).simplify(1e-3)
    walls = np.diff(shapely.get_coordinates(actual).view(complex)[:, 0])
    assert len(walls) == 6 and actual.hausdorff_distance(footprint) < 1
    np.testing.assert_allclose(np.abs(np.angle(walls / np.roll(walls, 1))), np.pi / 2, atol=1e-4)


@pytest.mark.parametrize("settings", [{"simplify": False}, {"squared_values": [0]}])
def test_confidence_is_the_mean_of_a_polygons_known_pixels(trace_array, settings):
    pixels = make_random_map(5)
    confidence = np.random.default_rng(0).random(pixels.shape, np.float32)
    confidence[::4, ::5] = np.nan
    polygons, _, actual = trace_array(pixels, confidence=confidence, **settings)
    is_large = shapely.area(polygons) > 20
    masks = [rasterize([polygon], pixels.shape) == 1 for polygon in polygons[is_large]]
    expected = [np.nanmean(confidence[mask]) for mask in masks]
    np.testing.assert_allclose(
        actual[is_large], expected, atol=0.02 * ("simplify" not in settings) + 1e-6
    )


def test_a_fragment_without_a_pixel_centre_has_a_confidence(trace_array):
    pixels = make_random_map(0)
    confidence = np.full(pixels.shape, 0.75, np.float32)
    polygons, _, actual = trace_array(pixels, 3, confidence, squared_values=[0])
    assert shapely.area(polygons).min() < 0.5 and (actual == 0.75).all()


def test_squaring_a_class_that_is_absent_gives_a_valid_coverage(trace_array):
    pixels = make_random_map(1)
    assert_exact_coverage(trace_array(pixels, squared_values=[9])[0], pixels)


def test_selected_polygons_are_those_of_the_whole_coverage(trace_array):
    pixels = make_random_map(1)
    polygons, values, _ = trace_array(pixels)
    actual, _, _ = trace_array(pixels, selected_values=[0, 2])
    assert {*shapely.normalize(actual)} == {*shapely.normalize(polygons[values != 1])}


def test_polygons_are_yielded_before_the_raster_is_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "_MAX_STRIP_TRANSITIONS", 200)
    raster = open_raster(write_raster(tmp_path / "map.tif", make_random_map(0)))
    first_batch = next(tracing.trace_outlines(raster, TraceSettings(NODATA), tmp_path))
    assert shapely.total_bounds(first_batch.polygons)[3] < 10


@pytest.mark.parametrize(
    "options, message",
    [
        ({"outlines": "smooth"}, "simple or pixels"),
        ({"min_area": -1}, "--min-area"),
        ({"min_area": float("nan")}, "--min-area"),
        ({"min_area": "5"}, "--min-area"),
        ({"outlines": "pixels", "square": ["roof"]}, "Use one"),
        ({"classes": ["tree"]}, "--vector-classes names 'tree'.*'road', 'roof'"),
        ({"square": "tree"}, "--square names 'tree'"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        OutlineOptions(**options).get_class_indices(Legend(["road", "roof"]))
