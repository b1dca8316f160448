import numpy as np
import pytest
from affine import Affine
from helpers import write_raster
from rasterio import warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.enums import Resampling
from rasterio.rpc import RPC
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.align import Alignment
from mmseg_diff.geo.raster.georeference import Georeference
from mmseg_diff.geo.raster.io import open_raster

UTM, DEGREES = CRS.from_epsg(32760), CRS.from_epsg(4326)
LOCAL = 'LOCAL_CS["site",UNIT["metre",1]]'
GRID = Affine(1, 0, 500_000, 0, -1, 8_000_000)
VALUES = np.arange(1600, dtype=np.float32).reshape(40, 40)


def create_raster(path, values=VALUES, **georeference):
    return open_raster(write_raster(path, values, False, **georeference))


def warp_source(source, image, resampling=Resampling.nearest, window=None):
    alignment, window = Alignment(source, image), window or Window(0, 0, 40, 40)
    source_window = alignment.get_source_window(window)
    values = source.read(1, window=source_window)
    return alignment.warp(values, source_window, window, resampling, np.nan)


def create_gcps(convert_to_ground):
    steps = range(0, 41, 10)
    return [GroundControlPoint(y, x, *convert_to_ground((x, y))) for y in steps for x in steps]


@pytest.mark.parametrize("kind", ["gcps", "rpcs"])
def test_a_half_turn_given_by_gcps_or_rpcs_is_aligned_on_either_side(tmp_path, kind):
    grid = Affine(1e-4, 0, 9.998, 0, -1e-4, 50.002)
    terms = np.eye(20).tolist()
    rpcs = RPC(
        *(300, 100, 50, 0.002, terms[0], terms[2], 19.5, 20, 10, 0.002),
        *(terms[0], [-term for term in terms[1]], 19.5, 20),
    )
    gcps = create_gcps(lambda pixel: grid * (40 - pixel[0], 40 - pixel[1]))
    georeference = {"gcps": gcps} if kind == "gcps" else {"rpcs": rpcs}
    rotated = create_raster(tmp_path / "a.tif", crs=DEGREES, **georeference)
    north_up = create_raster(tmp_path / "b.tif", transform=grid, crs=DEGREES)
    np.testing.assert_array_equal(warp_source(north_up, rotated), VALUES[::-1, ::-1])
    np.testing.assert_array_equal(warp_source(rotated, north_up), VALUES[::-1, ::-1])
    assert Alignment(rotated, rotated).is_direct


def test_nonlinear_gcps_are_followed_in_every_window(tmp_path):
    gcps = create_gcps(lambda pixel: GRID * (5 + pixel[0] + pixel[1] ** 2 / 400, 5 + pixel[1]))
    image = create_raster(tmp_path / "a.tif", gcps=gcps, crs=UTM)
    columns = np.tile(np.arange(60, dtype=np.float32), (60, 1))
    source = create_raster(tmp_path / "b.tif", columns, transform=GRID, crs=UTM)
    actual = warp_source(source, image, Resampling.bilinear)
    rows, columns = np.indices((40, 40))
    np.testing.assert_allclose(actual, 5 + columns + (rows + 0.5) ** 2 / 400, atol=0.2)
    part = warp_source(source, image, Resampling.bilinear, Window(7, 19, 20, 10))
    np.testing.assert_allclose(part, actual[19:29, 7:27], atol=1e-5)


@pytest.mark.parametrize("west, width", [(179, 20), (-181, 20), (-180, 3600), (0, 3600)])
def test_a_raster_in_degrees_is_aligned_across_the_antimeridian(tmp_path, west, width):
    (x,), (y,) = warp.transform(DEGREES, UTM, [180], [-17])
    grid = Affine(1000, 0, x - 20_000, 0, -1000, y)
    image = create_raster(tmp_path / "a.tif", transform=grid, crs=UTM)
    longitudes = (west + 0.1 * (np.arange(width) + 0.5)) % 360
    source = create_raster(
        tmp_path / "b.tif",
        np.tile(longitudes, (20, 1)),
        transform=Affine(0.1, 0, west, 0, -0.1, -16),
        crs=DEGREES,
    )
    rows, columns = np.indices((40, 40)).reshape(2, -1) + 0.5
    expected = np.array(warp.transform(UTM, DEGREES, *(grid * (columns, rows)))[0]) % 360
    np.testing.assert_allclose(warp_source(source, image).ravel(), expected, atol=0.051)
    boxes = sorted(Georeference(image).compute_extent_boxes(DEGREES))
    np.testing.assert_allclose(
        np.array(boxes)[:, ::2], [[-180.19, -179.81], [179.81, 180.19]], atol=0.02
    )


@pytest.mark.parametrize("crs", [LOCAL, "+proj=eqc +R=3396190", "EPSG:4326"])
def test_an_unconvertible_crs_on_the_image_grid_is_matched_directly(tmp_path, crs):
    usable = create_raster(tmp_path / "a.tif", transform=GRID, crs=UTM)
    unconvertible = create_raster(tmp_path / "b.tif", transform=GRID, crs=crs)
    assert Alignment(usable, unconvertible).is_direct
    assert Alignment(unconvertible, usable).is_direct
    distant = create_raster(tmp_path / "c.tif", transform=GRID * Affine.translation(99, 0), crs=crs)
    with pytest.raises(FileError, match=r"covers none|cannot be converted"):
        Alignment(distant, usable)
