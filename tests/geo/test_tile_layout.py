from itertools import combinations

import pytest
from affine import Affine
from helpers import GRID
from hypothesis import given
from hypothesis import strategies as st
from rasterio.crs import CRS
from scipy.cluster.hierarchy import DisjointSet

from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.grid import RasterGrid
from mmseg_diff.geo.raster.tile_layout import find_adjacent_tiles, locate_joined_tiles


def make_grid(left, top, width=10, height=10, scale=1, crs=GRID["crs"]):
    transform = GRID["transform"] * Affine.translation(left, top) * Affine.scale(scale)
    return RasterGrid(f"{left}_{top}.tif", (height, width), CRS.from_string(crs), transform)


@given(st.lists(st.tuples(*[st.integers(-6, 6)] * 2, *[st.integers(1, 3)] * 2), max_size=14))
def test_adjacent_tiles_match_a_comparison_of_all_pairs(boxes):
    cells, corners = (
        [{(x + i, y + j) for i in range(w + k) for j in range(h + k)} for x, y, w, h in boxes]
        for k in (0, 1)
    )
    pairs = list(combinations(range(len(boxes)), 2))
    overlapping = {index for a, b in pairs if cells[a] & cells[b] for index in (a, b)}
    components = DisjointSet(range(len(boxes)))
    for a, b in pairs:
        if corners[a] & corners[b] and not {a, b} & overlapping:
            components.merge(a, b)
    actual = map(sorted, find_adjacent_tiles([make_grid(*box) for box in boxes]))
    assert sorted(actual) == sorted(sorted(s) for s in components.subsets() if len(s) > 1)


@pytest.mark.parametrize(
    "grid, message",
    [
        (make_grid(10.5, 0), "not on the pixel grid"),
        (make_grid(10, 0, scale=2), "not on the pixel grid"),
        (make_grid(10, 0, crs="EPSG:32633"), "EPSG:32633.*not on the pixel grid"),
        (make_grid(0.001, 0), "same extent"),
        (make_grid(5000, 0), "far from"),
        (RasterGrid("a.png", (10, 10), None, Affine.identity()), "no geotransform"),
    ],
)
def test_tiles_that_form_no_mosaic_are_separate_and_cannot_be_joined(grid, message):
    grids = [make_grid(0, 0), grid]
    assert not list(find_adjacent_tiles(grids))
    with pytest.raises(FileError, match=f"{message}.*a directory"):
        locate_joined_tiles(grids)
