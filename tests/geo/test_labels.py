"""Label decoding, from a data directory through the legend survey to class indices."""

import json

import numpy as np
import pyogrio.raw
import pytest
import shapely
from helpers import (
    GRID,
    RGB,
    colourise_label,
    make_label,
    make_noise_image,
    write_data_directory,
    write_raster,
)
from PIL import Image
from rasterio.features import shapes
from rasterio.transform import from_origin
from rasterio.warp import transform_geom

from mmseg_diff.apis import init
from mmseg_diff.errors import InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import IGNORE, UNKNOWN, Legend
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.audit import audit_scenes
from mmseg_diff.geo.survey.layout import list_split_scenes
from mmseg_diff.geo.survey.legend import survey_legend

PALETTE = [(60, 16, 152), (110, 193, 228), (226, 169, 41)]
NAMES = ["a <b>", "route", "été"]


def decode_labels(root, table=None, **options):
    scenes = list_split_scenes(root, "train") + list_split_scenes(root, "val")
    if table:
        (root / "classes.csv").write_text(table)
    legend, _ = survey_legend([s.label for s in scenes], table and root / "classes.csv", **options)
    readers = [SceneReader(scene, Bands(**RGB), legend) for scene in scenes]
    return legend, {r.scene.name: r.labels.read(r.region) for r in readers}


def write_paletted_label(path, label, order=(0, 1, 2)):
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[label])
    image.putpalette(np.uint8(PALETTE)[list(order)].tobytes())
    image.save(path.with_suffix(".png"))


def write_mixed_label(path, label):
    """Write palettes in different orders and an RGB file, as real data sets contain."""
    index = int(path.stem[-1])
    if index == 2:
        write_raster(path, colourise_label(label, PALETTE))
    else:
        write_paletted_label(path, label, np.roll(range(3), index))


def make_polygon_writer(suffix, crs, codes):
    def write_label(path, label):
        regions = list(shapes(label, transform=GRID["transform"]))
        outlines = [json.dumps(transform_geom(GRID["crs"], crs, shape)) for shape, _ in regions]
        pyogrio.raw.write(
            path.with_suffix(suffix),
            shapely.to_wkb(shapely.from_geojson(outlines)),
            [np.arange(len(regions)), np.array(codes)[[int(value) for _, value in regions]]],
            ["id", "kind"],
            geometry_type="Polygon",
            crs=crs,
            encoding="utf-8",
        )

    return write_label


LABEL_WRITERS = {
    "indices": write_raster,
    "codes": lambda path, label: write_raster(path, (label + 1) * 10),
    "large codes": lambda path, label: write_raster(path, label.astype("uint16") * 1000 + 111),
    "floats": lambda path, label: write_raster(path, label.astype("float32")),
    "grey as RGB": lambda path, label: write_raster(path, np.stack([label] * 3)),
    "colours": lambda path, label: write_raster(path, colourise_label(label, PALETTE)),
    "RGBA": lambda path, label: write_raster(
        path, colourise_label(label, [(*c, 255) for c in PALETTE])
    ),
    "palette": write_paletted_label,
    "mixed": write_mixed_label,
    "finer grid": lambda path, label: write_raster(
        path, label.repeat(2, 0).repeat(2, 1), transform=from_origin(500_000, 5_400_000, 0.25, 0.25)
    ),
    "GeoJSON": make_polygon_writer(".geojson", "EPSG:4326", np.array(NAMES, object)),
    "GeoPackage": make_polygon_writer(".gpkg", "EPSG:3857", [10, 20, 30]),
    "Shapefile": make_polygon_writer(".shp", "EPSG:32632", np.array(NAMES, object)),
}


@pytest.mark.parametrize("encoding", LABEL_WRITERS)
def test_every_encoding_gives_the_same_classes(tmp_path, encoding):
    expected = write_data_directory(tmp_path, LABEL_WRITERS[encoding])
    legend, decoded = decode_labels(tmp_path)
    assert len(legend.classes) == 3
    np.testing.assert_equal(decoded, expected)


@pytest.mark.parametrize("encoding", ["indices", "colours", "palette", "mixed", "GeoJSON"])
def test_a_table_sets_the_names_and_their_order(tmp_path, encoding):
    expected = write_data_directory(tmp_path, LABEL_WRITERS[encoding])
    rows = [f'{i},"{",".join(map(str, PALETTE[i]))}",{NAMES[i]}' for i in (2, 1, 0)]
    legend, decoded = decode_labels(tmp_path, "\n".join(["value,colour,name", *rows]))
    assert list(legend.classes) == NAMES[::-1]
    np.testing.assert_equal(decoded, {name: 2 - label for name, label in expected.items()})


@pytest.mark.parametrize("encoding", ["indices", "codes", "colours", "mixed", "GeoJSON"])
def test_a_reordered_legend_decodes_into_the_new_order(tmp_path, encoding):
    expected = write_data_directory(tmp_path, LABEL_WRITERS[encoding])
    legend, _ = decode_labels(tmp_path)
    reordered = legend.reorder([legend.classes[index].upper() for index in (1, 2, 0)])
    for scene in list_split_scenes(tmp_path, "train"):
        reader = SceneReader(scene, Bands(**RGB), reordered)
        np.testing.assert_equal(reader.labels.read(reader.region), (expected[scene.name] + 2) % 3)
    with pytest.raises(InputError, match="cannot be matched by name"):
        legend.reorder(["x", "y", "z"])


@pytest.mark.parametrize("encoding", ["grey", "RGB", "one bit", "JPEG", "nodata 0"])
def test_binary_masks_decode_to_two_classes(tmp_path, encoding):
    def write_label(path, label):
        image = Image.fromarray(label * 255)
        if encoding == "nodata 0":
            write_raster(path, label * 255, nodata=0)
        else:
            image = image.convert({"RGB": "RGB", "one bit": "1"}.get(encoding, "L"))
            image.save(path.with_suffix(".jpg" if encoding == "JPEG" else ".png"))

    expected = write_data_directory(tmp_path, write_label, classes=2)
    np.testing.assert_equal(decode_labels(tmp_path)[1], expected)


def test_colours_match_within_tolerance_and_are_otherwise_unknown():
    legend = Legend(NAMES, PALETTE, ignore=[(0, 0, 0)])
    colours = np.uint8([(63, 14, 150), (226, 160, 41), (3, 0, 2), (255, 0, 0)]).T
    assert legend.decode_colours(colours).tolist() == [0, 2, IGNORE, UNKNOWN]
    assert legend.decode_values(np.uint8([0, 3, 255])).tolist() == [0, UNKNOWN, IGNORE]


@pytest.mark.parametrize("rows, is_error", [(1, False), (12, True)])
def test_unknown_values_are_a_note_or_an_error_by_fraction(tmp_path, rows, is_error):
    label = make_label()
    label[:rows] = 9
    scene = Scene(
        "a",
        write_raster(tmp_path / "i.tif", make_noise_image()),
        None,
        write_raster(tmp_path / "l.tif", label),
    )
    audit_result = audit_scenes([scene], InputSpec(Bands(**RGB), Legend(NAMES)))
    (message,) = audit_result.problems if is_error else audit_result.notes
    assert f"l.tif: {rows / 48:.2%} of the labels are no class (9)" in message
    assert len(audit_result.problems + audit_result.notes) == 1
    expected = np.bincount(np.where(label == 9, UNKNOWN, label).ravel(), minlength=256)
    np.testing.assert_array_equal(audit_result.pixels, expected)


def test_shared_polygon_file_labels_all_scenes(tmp_path):
    for index, split in enumerate(("train", "val")):
        grid = from_origin(500_000 + 32 * index, 5_400_000, 0.5, 0.5)
        write_raster(
            tmp_path / split / "images" / f"{split}.tif", make_noise_image(), transform=grid
        )
    footprint = shapely.to_wkb([shapely.box(500_030, 5_399_990, 500_036, 5_399_995)])
    pyogrio.raw.write(
        tmp_path / "labels.gpkg", footprint, [], [], geometry_type="Polygon", crs=GRID["crs"]
    )
    legend, decoded = decode_labels(tmp_path)
    expected = np.zeros((48, 128), np.uint8)
    expected[10:20, 60:72] = 1
    assert legend.classes == ("background", "foreground")
    np.testing.assert_array_equal(np.hstack([decoded["train"], decoded["val"]]), expected)


def test_pixels_outside_multiclass_polygons_are_unlabelled(tmp_path):
    expected = write_data_directory(
        tmp_path, lambda path, label: LABEL_WRITERS["GeoPackage"](path, label[:24])
    )
    for label in expected.values():
        label[24:] = IGNORE
    np.testing.assert_equal(decode_labels(tmp_path)[1], expected)


def test_a_table_without_a_frequent_code_is_rejected(tmp_path):
    labels = write_data_directory(tmp_path)
    with pytest.raises(InputError, match=r"classes\.csv lacks 2, found in"):
        decode_labels(tmp_path, "value,name\n0,a\n1,b")
    legend, decoded = decode_labels(tmp_path, "value,name\n0,a\n1,b\n2,Unlabelled")
    assert legend.classes == ("a", "b")
    expected = {name: np.where(label == 2, IGNORE, label) for name, label in labels.items()}
    np.testing.assert_equal(decoded, expected)


def test_unmodified_dubai_labels_are_decoded(real_data, tmp_path):
    colours = ["132,41,246", "226,169,41", "60,16,152", "254,221,58", "110,193,228"]
    table = tmp_path / "classes.csv"
    table.write_text("colour;name\n" + "".join(f"{c};class {i}\n" for i, c in enumerate(colours)))
    scenes = list_split_scenes(real_data / "dubai", "val")
    legend, _ = survey_legend([scene.label for scene in scenes], table)
    for scene in scenes:
        reader, rgb = (
            SceneReader(scene, Bands(**RGB), legend),
            Image.open(scene.label).convert("RGB"),
        )
        matches = (np.array(rgb)[:, :, None] == np.array(legend.palette)).all(-1)
        expected = np.where(matches.any(-1), matches.argmax(-1), IGNORE)
        np.testing.assert_array_equal(reader.labels.read(reader.region), expected)


@pytest.mark.parametrize(
    "table", ["value,name\n0,other\n1,roof", "colour,name\n#000000,other\n#ffffff,roof"]
)
def test_255_is_the_second_class_of_a_binary_table(tmp_path, table):
    expected = write_data_directory(
        tmp_path, lambda path, label: write_raster(path, label * 255), classes=2
    )
    np.testing.assert_equal(decode_labels(tmp_path, table)[1], expected)


def test_a_colour_table_is_rejected_for_value_labels(tmp_path):
    write_data_directory(tmp_path, lambda path, label: write_raster(path, label + 1))
    with pytest.raises(InputError, match="Add a value column"):
        decode_labels(tmp_path, "colour,name\n#ff0000,a\n#00ff00,b\n#0000ff,c")


def test_one_matching_colour_does_not_override_the_values(tmp_path):
    expected = write_data_directory(tmp_path, write_paletted_label)
    table = "value,colour,name\n0,#ff0000,a\n1,#3c1098,b\n2,#0000ff,c"
    np.testing.assert_equal(decode_labels(tmp_path, table)[1], expected)


def test_ignored_polygon_names_and_id_attribute_are_decoded(tmp_path):
    expected = write_data_directory(
        tmp_path, make_polygon_writer(".gpkg", GRID["crs"], np.array(["a", "b", "No data"], object))
    )
    np.testing.assert_equal(
        decode_labels(tmp_path)[1], {k: np.where(v == 2, IGNORE, v) for k, v in expected.items()}
    )
    boxes = shapely.to_wkb(
        [shapely.box(500_000 + x, 5_399_990, 500_005 + x, 5_400_000) for x in (0, 5)]
    )
    for path in tmp_path.glob("*/labels/*"):
        path.unlink()
        pyogrio.raw.write(
            path.with_suffix(".shp"),
            boxes,
            [np.array([2, 1])],
            ["id"],
            geometry_type="Polygon",
            crs=GRID["crs"],
        )
    assert decode_labels(tmp_path, "value,name\n1,roof\n2,road")[1]["scene 0"][
        0, 5:30:10
    ].tolist() == [
        1,
        0,
        IGNORE,
    ]


def test_init_rejects_shared_polygons_in_the_wrong_utm_zone(tmp_path):
    write_data_directory(tmp_path, lambda path, label: None)
    footprint = shapely.to_wkb([shapely.box(500_010, 5_399_990, 500_016, 5_399_995)])
    pyogrio.raw.write(
        tmp_path / "labels.gpkg", footprint, [], [], geometry_type="Polygon", crs="EPSG:32633"
    )
    with pytest.raises(InputError, match=r"labels\.gpkg, hold no class"):
        init(tmp_path, tmp_path / "c.py")
