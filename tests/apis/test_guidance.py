import shutil

import numpy as np
import pytest
import rasterio
from affine import Affine
from helpers import read_raster, write_raster
from rasterio.features import rasterize
from rasterio.warp import transform_geom
from scipy import ndimage

from mmseg_diff import apis
from mmseg_diff.errors import FileError, InputError
from mmseg_diff.geo.labels.prior import GAP, PriorReader
from mmseg_diff.geo.legend import Legend
from mmseg_diff.guidance import windows

pyogrio, shapely = pytest.importorskip("pyogrio"), pytest.importorskip("shapely")


class Town:
    """A validation scene, and the model's plain map of it."""

    def __init__(self, artifacts, directory):
        self.model = artifacts.model
        self.image, self.dsm, self.label = (
            artifacts.data / f"val/{kind}/district3.tif" for kind in ("images", "dsm", "labels")
        )
        with rasterio.open(self.image) as raster:
            self.grid = dict(crs=raster.crs, transform=raster.transform)
        self.ground_truth = read_raster(self.label)[0]
        self.classes = apis.predict(self.model, self.image, directory / "map.tif").classes
        self.plain_map = read_raster(directory / "map.tif")[0]

    def predict(self, directory, **options):
        apis.predict(self.model, self.image, directory / "map.tif", overwrite=True, **options)
        return read_raster(directory / "map.tif")[0]

    def convert_to_ground(self, shape):
        return shapely.affinity.affine_transform(shape, self.grid["transform"].to_shapely())

    def write_shapes(self, path, shapes, classes, crs=None, attribute="class", **options):
        shapes = [self.convert_to_ground(shape) for shape in shapes]
        if crs:
            shapes = [
                shapely.geometry.shape(transform_geom(self.grid["crs"], crs, s)) for s in shapes
            ]
        options |= dict(crs=crs or self.grid["crs"].to_wkt(), geometry_type="Unknown")
        columns = [np.array(classes, object)]
        pyogrio.raw.write(path, shapely.to_wkb(shapes), columns, [attribute], **options)
        return path


@pytest.fixture(scope="module")
def town(training_artifacts, tmp_path_factory):
    return Town(training_artifacts, tmp_path_factory.mktemp("plain"))


def test_a_shifted_prior_on_another_grid_mends_errors_without_seams(tmp_path, town, monkeypatch):
    transform = town.grid["transform"] * Affine.translation(6, -4) * Affine.scale(0.5)
    finer = town.ground_truth.repeat(2, 0).repeat(2, 1)
    prior = write_raster(
        tmp_path / "old/district3.tif", finer, crs=town.grid["crs"], transform=transform
    )
    updated = town.predict(tmp_path, prior=prior.parent, probabilities=tmp_path / "whole.tif")
    assert (updated != town.ground_truth).sum() < 0.8 * (town.plain_map != town.ground_truth).sum()
    monkeypatch.setattr(windows, "_TILE_VALUES", 1)
    town.predict(tmp_path, prior=prior, probabilities=tmp_path / "tiled.tif")
    tiled, whole = (read_raster(tmp_path / name) for name in ("tiled.tif", "whole.tif"))
    np.testing.assert_allclose(tiled, whole, atol=2e-3)


def test_a_cadastre_reveals_a_new_and_a_demolished_building(tmp_path, town):
    regions = rasterio.features.shapes(town.ground_truth, town.ground_truth == 1)
    buildings = sorted((shapely.geometry.shape(s) for s, _ in regions), key=lambda s: -s.area)
    corners = [shapely.box(x, y, x + 1, y + 1) for x in (0, 159) for y in (0, 159)]
    depth = ndimage.distance_transform_edt(np.pad(town.ground_truth != 1, 1))
    row, column = np.unravel_index(depth.argmax(), depth.shape)
    demolished = shapely.box(column - 9, row - 9, column + 7, row + 7)
    shapes = [*buildings[1:], demolished, *corners]
    prior = town.write_shapes(
        tmp_path / "old.gpkg", shapes, ["Building"] * len(shapes), "EPSG:4326"
    )
    town.predict(tmp_path, prior=prior, changes=tmp_path / "changes.gpkg")
    meta, _, geometries, (sources, targets, areas) = pyogrio.raw.read(tmp_path / "changes.gpkg")
    assert meta["fields"].tolist() == ["from", "to", "area_m2"]
    changes = shapely.from_wkb(geometries)
    np.testing.assert_allclose(areas, shapely.area(changes), rtol=1e-3)
    for expected, is_selected in (
        (buildings[0], targets == "building"),
        (demolished, sources == "building"),
    ):
        actual, expected = shapely.union_all(changes[is_selected]), town.convert_to_ground(expected)
        assert actual.intersection(expected).area > 0.5 * actual.union(expected).area
    assert set(sources[targets == "building"]) == {""}


def test_a_prior_is_read_by_its_own_names_or_by_the_codes_of_the_labels(tmp_path, town):
    legend = Legend(["a", "b", "c"], values=[1, 2, 3])
    values = np.arange(160 * 160).reshape(160, 160).astype(np.uint8) % 3
    coded = write_raster(tmp_path / "coded.tif", values + 1, **town.grid)
    with rasterio.open(
        named := write_raster(tmp_path / "named.tif", values, **town.grid), "r+"
    ) as file:
        file.update_tags(CLASS_0="C", CLASS_1="a", CLASS_2="parking")
    shapes = [shapely.box(0, 0, 9, 9), shapely.box(20, 0, 29, 9)]
    layer = town.write_shapes(tmp_path / "layer.gpkg", shapes, ["b", "b"], attribute="landuse")
    with rasterio.open(town.image) as image:
        window = rasterio.windows.Window(0, 0, 160, 160)
        np.testing.assert_array_equal(PriorReader([coded], image, legend).read(window), values)
        masked = write_raster(tmp_path / "masked.tif", values + 1, nodata=1, **town.grid)
        actual = PriorReader([masked], image, legend).read(window)
        np.testing.assert_array_equal(actual, np.array([255, 1, 2])[values])
        reader = PriorReader([named], image, legend)
        np.testing.assert_array_equal(reader.read(window), np.array([2, 0, 255])[values])
        assert "parking" in reader.notes[0]
        reader = PriorReader([layer], image, legend)
        assert reader.read(window)[4, [4, 14, 24, 34]].tolist() == [1, GAP, 1, 255]
        assert reader.allowed_classes[:, GAP].tolist() == [True, False, True]


def test_marks_in_several_layers_give_the_map_of_a_session(tmp_path, town):
    shapes = [shapely.Point(30.5, 40.5), shapely.LineString([(-20, 100.5), (90, 100.5)])]
    shapes.append(shapely.box(120, 10, 140, 25))
    path = tmp_path / "marks.gpkg"
    for index, shape in enumerate(shapes):
        town.write_shapes(
            path, [shape], [town.classes[index + 1]], "EPSG:3857", "Class", layer=f"layer {index}"
        )
    corrected = town.predict(tmp_path, corrections=path)
    assert corrected[40, 30] == 1 and (corrected[100, :90] == 2).all()
    assert (corrected[rasterize(shapes[2:], (160, 160)) == 1] == 3).all()

    with apis.MapSession(town.model, town.image) as session:
        np.testing.assert_array_equal(canvas := session.read(), town.plain_map)
        for index, shape in enumerate(shapes):
            update = session.correct(town.convert_to_ground(shape), index + 1)
            canvas[update.window.toslices()] = update.classes
        assert (canvas == corrected).mean() > 0.995  # Reprojection rounds the vertices.
        np.testing.assert_array_equal(read_raster(session.save(tmp_path / "saved.tif"))[0], canvas)
        for path, cause in ((tmp_path / "saved.tif", "exists"), (town.image, "is the input")):
            with pytest.raises(FileError, match=cause):
                session.save(path)
        with pytest.raises(InputError, match="lies outside"):
            session.correct((0, 0), "building")
        for _ in shapes:
            session.undo()
        np.testing.assert_array_equal(session.read(), town.plain_map)


def test_a_later_mark_replaces_an_earlier_one_and_a_hole_is_kept(town):
    point, ring = (
        shapely.Point(80.5, 80.5),
        shapely.box(20, 20, 60, 60) - shapely.box(30, 30, 50, 50),
    )
    with apis.MapSession(town.model, town.image) as session:
        first, second = (int(town.plain_map[80, 80] + offset) % 5 for offset in (1, 2))
        session.correct(town.convert_to_ground(point), second)
        expected = session.read()
        session.undo()
        session.correct(town.convert_to_ground(point), first)
        before = session.read()
        session.correct(town.convert_to_ground(point), second)
        np.testing.assert_array_equal(session.read(), expected)
        session.undo()
        np.testing.assert_array_equal(session.read(), before)
        session.undo()
        session.correct(town.convert_to_ground(ring), "water")
        np.testing.assert_array_equal(session.read()[31:49, 31:49], town.plain_map[31:49, 31:49])


def test_guidance_works_on_finer_pixels(tmp_path, town):
    grid = dict(town.grid, transform=town.grid["transform"] * Affine.scale(0.5))
    image = write_raster(
        tmp_path / "fine.tif", read_raster(town.image).repeat(2, 1).repeat(2, 2), **grid
    )
    expected = town.predict(tmp_path, prior=town.label)
    with apis.MapSession(town.model, image, town.dsm, prior=town.label) as session:
        assert (session.read()[::2, ::2] == expected).mean() > 0.95
        session.correct(grid["transform"] * (301.5, 11.5), value := int(expected[5, 150] + 1) % 5)
        assert session.read()[11, 301] == value


def test_a_rerun_notices_other_marks_and_never_replaces_a_prior(tmp_path, town):
    marks, point = tmp_path / "marks.geojson", shapely.Point(5, 5)
    arguments = town.model, town.image, tmp_path / "map.tif"
    apis.predict(*arguments, corrections=town.write_shapes(marks, [point], ["building"]))
    assert apis.predict(*arguments, corrections=town.write_shapes(marks, [point], [1])).skipped
    with pytest.raises(InputError, match="--overwrite"):
        apis.predict(*arguments, corrections=town.write_shapes(marks, [point], [2]))
    with pytest.raises(FileError, match="is the input"):
        apis.predict(*arguments, prior=tmp_path / "map.tif", overwrite=True)


@pytest.mark.parametrize(
    "option, shape, value, attribute, cause",
    [
        ("corrections", (5, 5, 9, 9), "castle", "class", "unknown class.*'castle'.*'building'"),
        ("corrections", (5, 5, 9, 9), None, "class", "an empty value"),
        ("corrections", (5, 5, 9, 9), "building", "note", "Add one called 'class'"),
        ("corrections", (-9, 5, -5, 9), "building", "class", "lie outside .*district3"),
        ("prior", (5, 5, 9, 9), "castle", "class", "castle.*none of the model's classes"),
        ("prior", (5, 5, 9, 9), 2, "floors", "no single class attribute"),
        ("prior", (900, 5, 909, 9), "building", "class", "covers none of .*district3"),
    ],
)
def test_bad_guidance_is_refused_before_mapping(
    tmp_path, town, option, shape, value, attribute, cause
):
    path = town.write_shapes(tmp_path / "a.gpkg", [shapely.box(*shape)], [value], None, attribute)
    with pytest.raises(FileError, match=rf"a\.gpkg .*{cause}"):
        town.predict(tmp_path, **{option: path})
    assert [file.name for file in tmp_path.iterdir()] == ["a.gpkg"]


def test_a_scene_without_guidance_gets_its_plain_map(tmp_path, town, caplog):
    images = town.image.parent
    shutil.copy(images.parent / "labels/district4.tif", prior := tmp_path / "old.tif")
    apis.predict(town.model, images, tmp_path / "maps", prior=prior, changes=tmp_path / "maps")
    np.testing.assert_array_equal(read_raster(tmp_path / "maps/district3.tif")[0], town.plain_map)
    assert "does not cover" in caplog.text
    assert pyogrio.read_info(tmp_path / "maps/district3_changes.gpkg")["features"] == 0
