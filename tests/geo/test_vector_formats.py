from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyogrio.raw
import pytest
import shapely
from helpers import GRID, write_raster
from rasterio.features import rasterize
from rasterio.warp import transform_geom

from mmseg_diff.errors import FileError
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.outlines.options import OutlineOptions, TraceSettings
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.vector_files import alias_vector_path
from mmseg_diff.geo.writers.class_encoding import build_class_encoding
from mmseg_diff.geo.writers.polygons import write_polygons, write_raster_polygons
from mmseg_diff.geo.writers.rasters import create_class_raster
from mmseg_diff.geo.writers.sidecars import is_disposable_sidecar, list_sidecar_paths
from mmseg_diff.geo.writers.signatures import build_signature_tags, is_complete, read_signature
from mmseg_diff.geo.writers.vector_formats import VECTOR_FORMATS, is_vector_file_path

LEGEND = Legend(["forêt & <水>", "roof"], [(9, 9, 9), (200, 0, 0)], values=[310, -2])
CLASSES = np.zeros((12, 14), np.uint8)
CLASSES[3:9, 3:9], CLASSES[:, 12:] = 1, 255


@pytest.fixture
def map_path(tmp_path):
    return write_raster(tmp_path / "map.tif", CLASSES)


def read_layer(path):
    with alias_vector_path(path) as alias:
        metadata, _, geometries, columns = pyogrio.raw.read(alias)
    fields = {name: list(column) for name, column in zip(metadata["fields"], columns, strict=True)}
    return shapely.from_wkb(geometries), fields, metadata["crs"]


@pytest.mark.parametrize("name", [*(f"v{s}" for s in VECTOR_FORMATS), "a!b.SHP", "a;b.shp.zip"])
def test_each_format_holds_the_map_and_its_signature(tmp_path, map_path, name):
    write_polygons(map_path, path := tmp_path / "out" / name, LEGEND, "abc")
    assert read_signature(path) == "abc" and is_complete(path)
    assert set(path.parent.iterdir()) <= {path, *list_sidecar_paths(path)}
    if path.suffix == ".dxf":
        assert "\nroof\n" in path.read_text("latin-1")
    elif path.suffix not in (".sql", ".pdf"):  # GDAL does not read these.
        polygons, fields, crs = read_layer(path)
        assert crs or path.suffix == ".csv"
        rows = set(zip(fields["value"], fields["class"], fields["code"], strict=True))
        assert rows == {(0, LEGEND.classes[0], 310), (1, "roof", -2)}
        assert sorted(set(fields["area_m2"])) == [9, 27]
        outlines = zip(
            transform_geom(crs or GRID["crs"], GRID["crs"], polygons), fields["value"], strict=True
        )
        actual = rasterize(outlines, CLASSES.shape, 255, transform=GRID["transform"])
        np.testing.assert_array_equal(actual, CLASSES)
    path.write_bytes(path.read_bytes()[:-9])
    assert not is_complete(path)


def test_a_shapefiles_side_files_are_verified_guarded_and_replaced(tmp_path, map_path):
    path, table, index = (tmp_path / f"v.{suffix}" for suffix in ("shp", "dbf", "qix"))
    index.write_text("outdated")
    assert index in list_sidecar_paths(path) and not is_disposable_sidecar(index, LEGEND)
    write_polygons(map_path, path, LEGEND, "abc")
    assert not index.exists()
    content = table.read_bytes()
    table.write_bytes(content.replace(b"roof", b"shed"))
    assert not is_complete(path)
    path.unlink()
    assert not is_disposable_sidecar(table, LEGEND)
    table.write_bytes(content)
    assert all(is_disposable_sidecar(p, LEGEND) for p in list_sidecar_paths(path) if p.exists())


def test_an_extension_decides_between_a_file_a_directory_and_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("old.maps").mkdir()
    assert all(is_vector_file_path(Path(name)) for name in ("x.kml", "x.SHP", "a.b.shp.zip"))
    assert not any(is_vector_file_path(Path(name)) for name in ("maps", "maps.v2", "old.maps", "."))
    for name in ("x.shape", "x.tif", "x.zip", "x.gdb"):
        with pytest.raises(FileError, match=r"End its name in .*\.gdb\.zip"):
            is_vector_file_path(Path(name))


def test_kml_needs_a_position_on_the_globe(tmp_path):
    map_path = write_raster(tmp_path / "map.tif", CLASSES, False)
    with pytest.raises(FileError, match="position on the globe"):
        write_polygons(map_path, tmp_path / "v.kml", LEGEND)
    assert list(tmp_path.iterdir()) == [map_path]


@pytest.mark.parametrize(
    "georeferenced, min_area, count", [(True, 9, 2), (True, 10, 1), (False, 36, 2), (False, 37, 1)]
)
def test_min_area_is_in_square_metres_or_else_in_pixels(tmp_path, georeferenced, min_area, count):
    map_path = write_raster(tmp_path / "map.tif", CLASSES, georeferenced)
    write_polygons(map_path, tmp_path / "v.gpkg", LEGEND, options=OutlineOptions(min_area=min_area))
    assert len(read_layer(tmp_path / "v.gpkg")[0]) == count


def test_a_selected_class_has_its_confidence(tmp_path, map_path):
    confidence_path = write_raster(tmp_path / "c.tif", np.where(CLASSES == 1, 0.75, 0.5))
    options = OutlineOptions(classes="Roof")
    write_polygons(map_path, tmp_path / "v.shp", LEGEND, "", options, confidence_path)
    expected = {"value": [1], "class": ["roof"], "code": [-2], "area_m2": [9], "confidence": [0.75]}
    assert read_layer(tmp_path / "v.shp")[1] == expected
    write_raster(confidence_path, np.zeros((3, 3)))
    with pytest.raises(FileError, match="one band of 14 x 12 px"):
        write_polygons(map_path, tmp_path / "v.shp", LEGEND, "", options, confidence_path)


def test_any_integer_raster_is_traced_with_the_callers_fields(tmp_path):
    pairs = write_raster(tmp_path / "pairs.tif", CLASSES.astype(np.uint16) * 256 + 3)

    def build_fields(values):
        return {"from": values // 256, "to": values % 256}

    write_raster_polygons(pairs, tmp_path / "v.gpkg", TraceSettings(nodata=3), build_fields)
    fields = read_layer(tmp_path / "v.gpkg")[1]
    assert sorted(zip(*fields.values(), strict=True)) == [(1, 3, 9), (255, 3, 6)]


@pytest.mark.parametrize(
    "codes, name, dtype, nodata",
    [
        ((20, 10), "m.tif", "uint8", 255),
        ((0, 255), "m.png", "uint8", 254),
        ((255, 3100), "m.tif", "uint16", 65_535),
        ((310, -2), "m.tif", "int16", 32_767),
        ((1, 100_000), "m.tif", "int32", 2**31 - 1),
    ],
)
def test_a_raster_of_codes_keeps_its_legend_and_gives_the_same_polygons(
    tmp_path, map_path, codes, name, dtype, nodata
):
    legend, path = Legend(LEGEND.classes, LEGEND.palette, codes), tmp_path / name
    encoding = build_class_encoding(legend, use_codes=True)
    with create_class_raster(path, open_raster(map_path), legend, encoding) as raster:
        raster.write(encoding.encode_classes(CLASSES), 1)
        raster.update_tags(**build_signature_tags("abc"))
    assert read_signature(path) == "abc" and is_complete(path)
    with open_raster(path) as raster:
        assert (raster.dtypes[0], raster.nodata) == (dtype, nodata)
        expected = np.select([CLASSES == 0, CLASSES == 1], codes, nodata)
        np.testing.assert_array_equal(raster.read(1), expected)
        assert raster.tags()[f"CLASS_{codes[1]}"] == "roof"
        sidecar = ElementTree.parse(f"{path}.aux.xml")
        if dtype.startswith("u"):
            assert raster.colormap(1)[codes[1]] == (200, 0, 0, 255)
            assert sidecar.findall(".//Category")[codes[1]].text == "roof"
    rows = [[cell.text for cell in row] for row in sidecar.iter("Row")]
    assert [str(codes[1]), "roof", "200", "0", "0"] in rows
    write_polygons(path, tmp_path / "actual.geojson", legend)
    write_polygons(map_path, tmp_path / "expected.geojson", legend)
    assert (tmp_path / "actual.geojson").read_text() == (tmp_path / "expected.geojson").read_text()


def test_a_png_refuses_codes_that_exceed_a_byte(tmp_path, map_path):
    encoding = build_class_encoding(LEGEND, use_codes=True)
    with pytest.raises(FileError, match=r"310, -2.*\.tif"):
        create_class_raster(tmp_path / "m.png", open_raster(map_path), LEGEND, encoding).__enter__()
