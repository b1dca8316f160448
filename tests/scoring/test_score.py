import csv
import json
import sys
from functools import partial

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from helpers import GRID, colourise_label, make_label, run_checked_command, write_raster
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.features import shapes
from rasterio.transform import from_origin
from rasterio.warp import transform as transform_points
from sklearn.metrics import confusion_matrix, jaccard_score

from mmseg_diff import apis
from mmseg_diff.cli import main
from mmseg_diff.errors import FileError, InputError
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.writers.class_encoding import build_class_encoding
from mmseg_diff.geo.writers.rasters import create_class_raster
from mmseg_diff.scoring import figures, outputs
from mmseg_diff.scoring.counting import count_pixels, count_points
from mmseg_diff.scoring.layers import ClassLayer, survey_layer
from mmseg_diff.scoring.matching import match_classes
from mmseg_diff.scoring.pairs import ScenePair
from mmseg_diff.scoring.point_table import PointTable
from mmseg_diff.scoring.points import SamplePoints

NAMES = ["road", "building", "tree"]
PALETTE = [(200, 0, 0), (0, 0, 200), (0, 200, 0)]
TRUTH = make_label()
MAPPED = np.where(np.random.default_rng(0).random(TRUTH.shape) < 0.2, make_label(seed=1), TRUTH)
EXPECTED = confusion_matrix(TRUTH.ravel(), MAPPED.ravel()).tolist()


@pytest.fixture(autouse=True)
def skip_drawing(monkeypatch, request):
    """Drawing takes most of a call's time, so only the tests of the pictures do it."""
    for name in () if "picture" in request.node.name else ("draw_errors", "draw_confusion"):
        monkeypatch.setattr(outputs, name, lambda *_: np.zeros((1, 1, 3), np.uint8))


def encode_classes(classes, values, dtype=np.uint8):
    return np.array(values, dtype)[classes]


def write_own_map(path, classes=MAPPED, names=NAMES, values=(0, 1, 2), palette=PALETTE, **profile):
    codes, colours = encode_classes(classes, values), dict(zip(values, palette, strict=False))
    write_raster(path, codes, colormap=colours, nodata=255, **profile)
    with rasterio.open(path, "r+") as raster:
        raster.update_tags(**{f"CLASS_{v}": name for v, name in zip(values, names, strict=False)})
    return path


def write_table(path, values, names=NAMES):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = (f"{value},{name}\n" for value, name in zip(values, names, strict=True))
    path.write_text("value,name\n" + "".join(rows))
    return path


def write_features(path, geometries, crs=GRID["crs"], **columns):
    values = [np.array(c, object if isinstance(c[0], str) else None) for c in columns.values()]
    kind = geometries[0].geom_type
    pyogrio.raw.write(
        path, shapely.to_wkb(geometries), values, list(columns), crs=crs, geometry_type=kind
    )
    return path


def write_polygons(path, classes, codes=NAMES, mask=None):
    features = list(shapes(classes, mask, transform=GRID["transform"]))
    geometries = [shapely.geometry.shape(geometry) for geometry, _ in features]
    return write_features(path, geometries, label=[codes[int(value)] for _, value in features])


@pytest.fixture
def score(tmp_path):
    return partial(apis.score, out=tmp_path / "scores")


@pytest.fixture
def own_map(tmp_path):
    return write_own_map(tmp_path / "map.tif")


def test_our_maps_score_as_the_test_command_does(tmp_path, training_artifacts, score):
    data, model = training_artifacts.data / "val", training_artifacts.model
    apis.test(training_artifacts.config, model, tmp_path / "test", out=tmp_path / "png")
    apis.predict(model, data / "images", tmp_path / "maps", preview=tmp_path / "maps")
    write_raster(tmp_path / "maps/district3_uncertainty.tif", np.float32(TRUTH) / 7)
    expected = json.loads((tmp_path / "test/metrics.json").read_text())
    for maps in ("png", "maps"):
        score(tmp_path / maps, data / "labels")
        actual = json.loads((tmp_path / "scores/metrics.json").read_text())
        assert actual == expected | {"dataset": "labels", "split": "all"}


@pytest.mark.parametrize(
    "name, codes",
    [
        ("map.tif", (30, 10, 20)),
        ("map.png", (2, 255, 0)),
        ("map.tif", (1100, 255, 65535)),
        ("map.tif", (-5, 0, 300)),
        ("map.tif", (111_000, 255, 7)),
    ],
)
@pytest.mark.parametrize("reference_kind", ["raster", "polygons"])
def test_a_map_of_class_codes_scores_as_a_map_of_indices(
    tmp_path, score, name, codes, reference_kind
):
    legend, classes = Legend(NAMES, PALETTE, codes), MAPPED.copy()
    classes[:3] = 255
    image_path = write_raster(tmp_path / "truth.tif", encode_classes(TRUTH, codes, np.int32))
    reference = image_path
    if reference_kind == "polygons":
        reference = write_polygons(tmp_path / "truth.gpkg", TRUTH)
    table = write_table(tmp_path / "table.csv", codes) if reference_kind == "raster" else None
    reports = []
    for use_codes in (False, True):
        encoding = build_class_encoding(legend, use_codes)
        with (
            rasterio.open(image_path) as image,
            create_class_raster(tmp_path / name, image, legend, encoding) as raster,
        ):
            raster.write(encoding.encode_classes(classes), 1)
        score(tmp_path / name, reference, classes=table)
        reports.append(json.loads((tmp_path / "scores/metrics.json").read_text()))
    assert reports[1] == reports[0]
    assert (
        reports[1]["confusion"] == confusion_matrix(TRUTH[3:].ravel(), MAPPED[3:].ravel()).tolist()
    )


def test_the_command_draws_pictures_without_torch(tmp_path, own_map):
    reference = write_raster(tmp_path / "truth.tif", TRUTH)
    code = "import sys; from mmseg_diff.cli import main; main(); assert 'torch' not in sys.modules"
    arguments = ["score", own_map, reference, "--out", tmp_path / "scores"]
    assert f"OA {100 * (TRUTH == MAPPED).mean():.2f}" in run_checked_command(
        sys.executable, "-c", code, *arguments
    )
    pixels = np.array(Image.open(tmp_path / "scores/errors.png"))
    error_count, correct_count = (
        (pixels == colour).all(2).sum() for colour in (figures.ERROR_COLOUR, figures.CORRECT_COLOUR)
    )
    error_share = error_count / (error_count + correct_count)
    assert error_share == pytest.approx((TRUTH != MAPPED).mean(), abs=0.01)


@pytest.mark.parametrize("map_values", [(0, 1, 2), (10, 20, 30)])
@pytest.mark.parametrize("values", [(10, 20, 30), (1, 2, 3), (2, 0, 1), (-5, 300, 7)])
def test_the_data_directorys_table_names_the_reference_codes(tmp_path, score, values, map_values):
    write_table(tmp_path / "data/classes.csv", values[::-1], [n.upper() for n in NAMES[::-1]])
    reference = write_raster(tmp_path / "data/val/labels/a.tif", encode_classes(TRUTH, values, "h"))
    report = score(write_own_map(tmp_path / "a.tif", values=map_values), reference)
    assert (report["classes"], report["confusion"]) == (NAMES, EXPECTED)
    expected = jaccard_score(TRUTH.ravel(), MAPPED.ravel(), average="macro")
    assert report["mIoU"] == pytest.approx(100 * expected, abs=1e-3)


def test_a_model_trained_without_a_table_matches_one_by_its_label_codes(tmp_path, score):
    table = tmp_path / "t.csv"
    table.write_text("value,colour,name\n3,#00c800,tree\n2,#0000c8,building\n1,#c80000,road\n")
    reference = write_raster(tmp_path / "truth.tif", TRUTH + 1)
    for names in (["class 1", "class 2", "class 3"], ["#c80000", "#0000c8", "#00c800"]):
        report = score(write_own_map(tmp_path / "map.tif", names=names), reference, classes=table)
        assert (report["classes"], report["confusion"]) == (NAMES[::-1], np.flip(EXPECTED).tolist())


def test_a_map_of_several_blocks_is_counted_and_subsampled_whole(tmp_path):
    mapped = np.random.default_rng(0).integers(3, size=(520, 4200), dtype=np.uint8)
    path = write_own_map(tmp_path / "map.tif", mapped)
    layer, pair = survey_layer([path]), ScenePair("map", path, path)
    scene, thumbnails, _ = count_pixels(pair, layer, layer, None)
    assert scene.counts.diagonal()[:3].tolist() == np.bincount(mapped.ravel()).tolist()
    np.testing.assert_array_equal(thumbnails.map, mapped[::5, ::5])
    rows, columns = np.array([0, 511, 512, 519]), np.array([4199, 4095, 4096, 0])
    coordinates = np.column_stack(GRID["transform"] * (columns + 0.5, rows + 0.5))
    table = PointTable(coordinates, None, {"class": [0, 255, 0, 255]})
    scene, thumbnails, _ = count_points(
        pair, layer, SamplePoints(path, table, None, None, True), None
    )
    assert thumbnails.points[:, 2:].T.tolist() == [[0, 1, 0, 1], mapped[rows, columns].tolist()]
    assert scene.areas == pytest.approx(np.bincount(mapped.ravel()) * 0.25 / 10_000)


def test_references_that_need_no_table(tmp_path, score, own_map):
    for reference in (
        write_raster(tmp_path / "indices.tif", TRUTH),
        write_raster(tmp_path / "plain.png", TRUTH, georeferenced=False),
        write_raster(tmp_path / "rgb.tif", colourise_label(TRUTH, PALETTE)),
        write_raster(
            tmp_path / "palette.tif", 3 - TRUTH, colormap=dict(enumerate(PALETTE[::-1], 1))
        ),
        write_own_map(tmp_path / "own.tif", 2 - TRUTH, NAMES[::-1], palette=[(9, 9, 200)] * 3),
        write_polygons(tmp_path / "names.gpkg", TRUTH),
        write_polygons(tmp_path / "codes.shp", TRUTH, [0, 1, 2]),
    ):
        assert score(own_map, reference)["confusion"] == EXPECTED, reference
    unnamed_map = write_own_map(tmp_path / "b.tif", names=["class 1", "class 2", "class 3"])
    assert score(unnamed_map, write_raster(tmp_path / "c.tif", TRUTH + 1))["confusion"] == EXPECTED


@pytest.mark.parametrize(
    "values, message",
    [
        ((10, 20, 30), "cannot be matched"),
        ((1, 2, 3), "cannot be matched"),
        ((1, 2, 0), "would agree on .* 'road' as 'building'"),
    ],
)
def test_other_codes_without_a_table_are_refused(tmp_path, score, own_map, values, message):
    with pytest.raises(FileError, match=f"{message}.*--classes"):
        score(own_map, write_raster(tmp_path / "truth.tif", encode_classes(TRUTH, values)))
    assert not (tmp_path / "scores").exists()


def test_shifted_codes_are_refused_even_if_the_map_has_them_all(tmp_path, score):
    own_map = write_own_map(tmp_path / "map.tif", names=[*NAMES, "water"], values=range(4))
    with pytest.raises(FileError, match="would agree"):
        score(own_map, write_raster(tmp_path / "truth.tif", TRUTH + 1))


def test_names_must_match_unless_only_one_side_has_more(tmp_path, score, own_map, caplog):
    reference = write_raster(tmp_path / "truth.tif", TRUTH)
    with pytest.raises(FileError, match=r"'tree'.*cannot be matched.*'forest'"):
        table = write_table(tmp_path / "t.csv", range(3), ["road", "building", "forest"])
        score(own_map, reference, classes=table)
    score(own_map, reference, classes=write_table(tmp_path / "t.csv", (1, 0, 2)))
    assert "would agree" in caplog.text
    truth = TRUTH.copy()
    truth[0] = 3
    report = score(own_map, write_polygons(tmp_path / "t.gpkg", truth, [*NAMES, "water"]))
    assert report["confusion"] == confusion_matrix(truth.ravel(), MAPPED.ravel()).tolist()
    assert "has ['water']" in caplog.text


def test_another_programs_map_on_another_grid(tmp_path, score, caplog):
    """The map has pixels of half the size, its own codes and nodata, and covers the upper half."""
    codes = encode_classes(MAPPED, (300, 100, 200), np.int16)[:24].repeat(2, 0).repeat(2, 1)
    codes[:8] = -7
    grid = dict(transform=from_origin(500_000, 5_400_000, 0.25, 0.25), nodata=-7)
    foreign_map = write_raster(tmp_path / "map.tif", codes, **grid)
    # UTM zone 32 south differs from zone 32 north by the false northing alone.
    south = dict(crs="EPSG:32732", transform=from_origin(500_000, 15_400_000, 0.5, 0.5))
    reference = write_raster(tmp_path / "truth.tif", TRUTH + 1, **south)
    map_table = write_table(tmp_path / "m.csv", (300, 100, 200))
    table = write_table(tmp_path / "r.csv", (1, 2, 3))
    report = score(foreign_map, reference, classes=table, map_classes=map_table)
    expected = 4 * confusion_matrix(TRUTH[4:24].ravel(), MAPPED[4:24].ravel())
    assert report["confusion"] == expected.tolist()
    assert "1,024 of the 6,144 labelled pixels are not scored" in caplog.text
    with pytest.raises(FileError, match="cannot be matched"):
        score(foreign_map, reference, classes=table)


def test_unnamed_maps_take_the_references_classes(tmp_path, score):
    reference = write_raster(tmp_path / "truth.tif", TRUTH + 1)
    foreign_map = write_raster(tmp_path / "map.tif", MAPPED + 1)
    assert score(foreign_map, reference)["confusion"] == EXPECTED
    table = write_table(tmp_path / "t.csv", (1, 2, 3))
    report = score(foreign_map, reference, classes=table, exclude=["tree"])
    assert (report["classes"], report["confusion"]) == (NAMES[:2], EXPECTED)
    uniform_map = write_raster(tmp_path / "uniform.tif", np.full_like(TRUTH, 2))
    assert score(uniform_map, reference)["OA"] == pytest.approx(100 * (TRUTH == 1).mean(), abs=1e-3)
    polygon_map = write_polygons(tmp_path / "map.gpkg", MAPPED)
    assert score(polygon_map, reference, classes=table)["OA"] == report["OA"]
    categories = "".join(f"<Category>{name}</Category>" for name in ["", *NAMES])
    (tmp_path / "map.tif.aux.xml").write_text(
        f'<PAMDataset><PAMRasterBand band="1"><CategoryNames>{categories}</CategoryNames>'
        "</PAMRasterBand></PAMDataset>"
    )
    assert score(foreign_map, write_polygons(tmp_path / "t.gpkg", TRUTH))["confusion"] == EXPECTED


def test_masks_and_footprints_match_two_classes(tmp_path, score):
    truth, mapped = (TRUTH == 1).astype(np.uint8), (MAPPED == 1).astype(np.uint8)
    references = (
        write_raster(tmp_path / "mask.tif", 255 * truth),
        write_polygons(tmp_path / "footprints.gpkg", truth, mask=truth == 1),
    )
    for map_path in (
        write_own_map(tmp_path / "own.tif", 1 - mapped, ["roof", "background"]),
        write_raster(tmp_path / "foreign.tif", mapped),
    ):
        for reference in references:
            expected = 100 * (truth == mapped).mean()
            assert score(map_path, reference)["OA"] == pytest.approx(expected, abs=1e-3)


def test_the_ground_between_polygons_is_the_maps_background(tmp_path, score):
    own_map = write_own_map(tmp_path / "map.tif", names=["background", *NAMES[1:]])
    reference = write_polygons(tmp_path / "truth.gpkg", TRUTH, mask=TRUTH > 0)
    assert score(own_map, reference)["confusion"] == EXPECTED


def test_a_rare_colour_is_unlabelled_and_an_area_limits_the_scores(tmp_path, score, own_map):
    colours = colourise_label(TRUTH, PALETTE)
    colours[:, :2] = 155
    expected = confusion_matrix(TRUTH[2:].ravel(), MAPPED[2:].ravel()).tolist()
    assert score(own_map, write_raster(tmp_path / "rgb.tif", colours))["confusion"] == expected
    area = write_features(tmp_path / "a.gpkg", [shapely.box(499_000, 0, 501_000, 5_399_999)])
    reference = write_raster(tmp_path / "truth.tif", TRUTH)
    assert score(own_map, reference, area=area)["confusion"] == expected


def test_tiles_against_one_reference_or_files_of_their_names(tmp_path, score, caplog):
    for index in range(6):
        rows = slice(8 * index, 8 * index + 8)
        grid = dict(transform=from_origin(500_000, 5_400_000 - 4 * index, 0.5, 0.5))
        write_own_map(tmp_path / f"maps/t{index}_pred.tif", MAPPED[rows], **grid)
        write_raster(tmp_path / f"labels/t{index}_mask.tif", TRUTH[rows], **grid)
    write_raster(tmp_path / "labels/other.tif", TRUTH)
    for reference in (write_raster(tmp_path / "truth.tif", TRUTH), tmp_path / "labels"):
        report = score(tmp_path / "maps", reference)
        assert report["confusion"] == EXPECTED and len(report["scenes"]) == 6
    assert "other.tif, as no map has the same name" in caplog.text
    write_own_map(tmp_path / "maps/t0_pred.tif", MAPPED[:8], NAMES[::-1])
    with pytest.raises(FileError, match="other classes"):
        score(tmp_path / "maps", tmp_path / "labels")


def test_unusable_inputs_and_outputs_are_refused(tmp_path, score, own_map):
    distant = write_raster(tmp_path / "far.tif", TRUTH, transform=from_origin(600_000, 10, 1, 1))
    small = write_raster(tmp_path / "small.png", TRUTH[:20], georeferenced=False)
    reference = write_raster(tmp_path / "truth.tif", TRUTH)
    (tmp_path / "empty").mkdir()
    for path, options, message in (
        (distant, {}, "covers none"),
        (small, {}, "the same size"),
        (tmp_path / "missing.tif", {}, "does not exist"),
        (tmp_path / "empty", {}, "no file with the name"),
        (reference, {"exclude": ["sea"]}, "--exclude"),
        (reference, {"crs": "EPSG:4326"}, "no sample points"),
        (reference, {"out": reference}, "not a directory"),
    ):
        with pytest.raises(InputError, match=message):
            score(own_map, path, **options)
    score(own_map, reference)
    (tmp_path / "scores/metrics.json").write_text("{}")
    with pytest.raises(FileError, match="--overwrite"):
        score(own_map, reference)
    assert score(own_map, reference, overwrite=True)["confusion"] == EXPECTED


def test_the_confusion_table_keeps_names_as_text(tmp_path, score):
    own_map = write_own_map(tmp_path / "map.tif", names=["=1+1", "a, b", "水"])
    score(own_map, write_raster(tmp_path / "truth.tif", TRUTH))
    header, *rows = csv.reader((tmp_path / "scores/confusion.csv").read_text().splitlines())
    assert header[1:] == [row[0] for row in rows] == ["'=1+1", "a, b", "水"]
    assert [list(map(int, row[1:])) for row in rows] == EXPECTED


@given(st.permutations(range(5)), st.integers(0, 2**32 - 1))
def test_the_order_of_the_references_classes_does_not_matter(order, seed):
    confusion = np.random.default_rng(seed).integers(1, 99, (5, 5))
    names = np.array(list("abcde"))
    map_layer = ClassLayer("map", Legend(names.tolist()), is_declared=True)
    reference = ClassLayer("reference", Legend(names[order].tolist()))
    counts = np.pad(confusion[order], (0, 1), constant_values=7)
    actual = match_classes(map_layer, reference, counts).build_confusion(counts)
    np.testing.assert_array_equal(actual, confusion)


ROWS, COLUMNS = np.random.default_rng(2).integers(TRUTH.shape, size=(200, 2)).T
XS, YS = GRID["transform"] * (COLUMNS + 0.5, ROWS + 0.5)
LONGITUDES, LATITUDES = transform_points(GRID["crs"], "EPSG:4326", XS, YS)
POINT_CODES = TRUTH[ROWS, COLUMNS].tolist()
POINT_NAMES = [NAMES[code] for code in POINT_CODES]
POINT_CONFUSION = confusion_matrix(POINT_CODES, MAPPED[ROWS, COLUMNS]).tolist()


def write_csv(path, delimiter=",", encoding="utf-8", **columns):
    with path.open("w", encoding=encoding, newline="") as file:
        rows = zip(*columns.values(), strict=True)
        csv.writer(file, delimiter=delimiter).writerows([columns, *rows, []])
    return path


def test_points_give_the_same_scores_in_every_format(tmp_path, score, own_map):
    points, degrees = shapely.points(XS, YS), shapely.points(LONGITUDES, LATITUDES)
    decimal_commas = [[str(value).replace(".", ",") for value in axis] for axis in (XS, YS)]
    decoys = dict(id=list(range(200)), map_class=MAPPED[ROWS, COLUMNS].tolist())
    for path in (
        write_features(tmp_path / "a.gpkg", points, **decoys, landcover=POINT_NAMES),
        write_features(tmp_path / "a.shp", points, class_id=POINT_CODES, class_name=POINT_NAMES),
        write_features(tmp_path / "a.geojson", degrees, "EPSG:4326", truth=POINT_CODES),
        write_csv(tmp_path / "a.csv", x=XS, y=YS, **decoys, ref_class=POINT_CODES),
        write_csv(tmp_path / "b.csv", Latitude=LATITUDES, Longitude=LONGITUDES, a=POINT_NAMES),
        write_csv(tmp_path / "c.csv", WKT=shapely.to_wkt(points), label=POINT_NAMES),
        write_csv(tmp_path / "d.txt", "\t", "utf-16", easting=XS, northing=YS, a=POINT_CODES),
        write_csv(
            tmp_path / "e.csv",
            ";",
            "utf-8-sig",
            X=decimal_commas[0],
            Y=decimal_commas[1],
            Klasse=POINT_NAMES,
        ),
    ):
        assert score(own_map, path)["confusion"] == POINT_CONFUSION, path


def test_points_give_areas_and_a_picture(tmp_path, own_map, capsys):
    points = write_csv(
        tmp_path / "p.csv", x=[*XS, 0, XS[0]], y=[*YS, 0, YS[0]], label=[*POINT_NAMES, "tree", ""]
    )
    main(["score", str(own_map), str(points), "--out", str(tmp_path / "scores")])
    assert "1 of the 201 labelled points are not scored" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "scores/areas.csv").read_text().splitlines()))
    mapped_hectares = np.bincount(MAPPED.ravel()) * 0.25 / 10_000
    expected = POINT_CONFUSION / np.sum(POINT_CONFUSION, 0) @ mapped_hectares
    assert [float(row["area_ha"]) for row in rows] == pytest.approx(expected, abs=1e-6)
    pixels = np.array(Image.open(tmp_path / "scores/errors.png"))
    assert (pixels[: len(pixels) * 3 // 4] == figures.ERROR_COLOUR).all(2).any()


def test_areas_in_degrees_follow_the_latitude(tmp_path, score):
    classes = np.repeat(np.uint8([0, 1]), 60)[:, None].repeat(20, 1)
    grid = dict(crs="EPSG:4326", transform=from_origin(0, 60, 0.5, 0.5))
    own_map = write_own_map(tmp_path / "map.tif", classes, NAMES[:2], **grid)
    points = write_csv(tmp_path / "p.csv", lon=[1] * 4, lat=[50, 40, 20, 10], a=[0, 0, 1, 1])
    actual = [row["area"] for row in score(own_map, points)["estimates"]["per_class"].values()]
    expected = -np.diff(np.sin(np.radians([60, 30, 0]))) * np.radians(10) * 6_371_007**2 / 10_000
    assert actual == pytest.approx(expected, rel=0.01)


def test_ambiguous_or_misplaced_points_are_refused(tmp_path, score, own_map):
    path = tmp_path / "p.csv"
    other_codes = MAPPED[ROWS, COLUMNS]
    for columns, message, options in (
        (dict(x=LONGITUDES, y=LATITUDES, a=POINT_CODES), "--crs", dict(crs="EPSG:4326")),
        (dict(x=XS, y=YS, class1=other_codes, class2=POINT_CODES), "--attribute", None),
    ):
        with pytest.raises(FileError, match=message):
            score(own_map, write_csv(path, **columns))
        report = score(own_map, path, **options or dict(attribute="class2"))
        assert report["confusion"] == POINT_CONFUSION
    for text, message in (
        ("a,b\n1,2\n", "x,y,class"),
        ("x,y,class\n1,2,0\n1,north,0\n", "line 3"),
        ("x,y,class\n1,5,2,5,0\n", "more cells"),
        ("x,y,map_class\n1,2,0\n", "--attribute"),
    ):
        path.write_text(text)
        with pytest.raises(FileError, match=message):
            score(own_map, path)


def test_a_table_merges_the_classes_of_our_map_by_value_and_not_by_colour(tmp_path):
    path = write_own_map(tmp_path / "map.tif", palette=Legend(NAMES).palette)
    table = write_table(tmp_path / "merged.csv", (0, 1, 2), ["road", "tree", "tree"])
    reference = write_raster(tmp_path / "reference.tif", TRUTH)
    report = apis.score(path, reference, tmp_path / "out", classes=table, map_classes=table)
    assert report["confusion"] == confusion_matrix(TRUTH.ravel() > 0, MAPPED.ravel() > 0).tolist()
