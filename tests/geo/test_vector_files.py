import pyogrio.raw
import pytest
import shapely

from mmseg_diff.geo.labels.polygon_file import open_polygons
from mmseg_diff.geo.vector_files import alias_vector_path


@pytest.mark.parametrize("name", ["a!b/c.shp", "a/b!c.gpkg", "a;b/c;d.geojson", "a?/b.c!.fgb"])
def test_uri_syntax_in_a_path_is_literal(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / name
    path.parent.mkdir()
    polygons = shapely.to_wkb([shapely.box(1, 2, 3, 4)])
    with alias_vector_path(path) as alias:
        pyogrio.raw.write(alias, polygons, [], [], geometry_type="Polygon", crs="EPSG:32632")
    assert list(tmp_path.iterdir()) == [path.parent]
    file = open_polygons(path)
    assert (file.shapes[0].bounds, file.crs.to_epsg()) == ((1, 2, 3, 4), 32632)
