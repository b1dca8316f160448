import json
import shutil
import sys
from importlib.util import find_spec
from unittest.mock import Mock
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import torch
from affine import Affine
from helpers import GRID, REPO, assert_same_confusion, read_raster, run_command, write_raster
from hypothesis import given
from hypothesis import strategies as st
from rasterio.features import rasterize
from rasterio.transform import from_origin
from rasterio.warp import transform_geom
from scipy import ndimage
from sklearn.metrics import confusion_matrix

from mmseg_diff import apis
from mmseg_diff.errors import InputError
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.mapping import mapper
from mmseg_diff.tiling.stitch import compute_argmax

SCENE_FILE_NAME = "district3.tif"
# A GPU host's own Python may lack these.
needs_gis_libraries = pytest.mark.skipif(
    not all(map(find_spec, ["pyogrio", "shapely", "rio_cogeo"])), reason="GIS libraries are missing"
)


@pytest.fixture(scope="module")
def scene(training_artifacts, tmp_path_factory):
    """A val scene's image, DSM and map."""
    out = tmp_path_factory.mktemp("map") / "map.tif"
    apis.predict(
        training_artifacts.model, training_artifacts.data / "val/images" / SCENE_FILE_NAME, out
    )
    return (
        read_raster(training_artifacts.data / "val/images" / SCENE_FILE_NAME),
        read_raster(training_artifacts.data / "val/dsm" / SCENE_FILE_NAME),
        read_raster(out)[0],
    )


def predict_arrays(training_artifacts, directory, image, dsm, name="image.tif", **profile):
    paths = (
        write_raster(directory / name, image, **profile),
        write_raster(directory / "dsm.tif", dsm, False),
    )
    return apis.predict(training_artifacts.model, paths[0], directory / "map.tif", paths[1])


def test_a_map_scores_what_the_test_reported(training_artifacts, scene, device):
    reported = json.loads((training_artifacts.model.parent / "metrics.json").read_text())["scenes"][
        "district3"
    ]
    ground_truth = read_raster(training_artifacts.data / "val/labels" / SCENE_FILE_NAME)
    actual = confusion_matrix(ground_truth.ravel(), scene[2].ravel())
    assert_same_confusion(actual, np.array(reported["confusion"]), device)


def test_inference_model_gives_the_same_map_from_a_path_and_an_array(
    training_artifacts, scene, device
):
    from mmseg.apis import inference_model, init_model

    model, path = (
        init_model(str(training_artifacts.config), str(training_artifacts.model), device),
        training_artifacts.data / "val/images" / SCENE_FILE_NAME,
    )
    for source in (str(path), np.vstack(scene[:2]).transpose(1, 2, 0), str(path)):
        np.testing.assert_array_equal(inference_model(model, source).pred_sem_seg.data[0], scene[2])


def test_mmsegs_inferencer_gives_the_same_map(training_artifacts, scene, device):
    from mmseg.apis import MMSegInferencer

    inferencer = MMSegInferencer(
        str(training_artifacts.config), str(training_artifacts.model), device=device
    )
    result = inferencer(str(training_artifacts.data / "val/images" / SCENE_FILE_NAME))
    np.testing.assert_array_equal(result["predictions"], scene[2])


@needs_gis_libraries
def test_all_outputs_of_a_scene_with_a_nodata_border(tmp_path, training_artifacts, scene):
    import pyogrio.raw
    import shapely
    from rio_cogeo import cog_validate

    image, dsm = (np.tile(layer, (1, 2, 5))[:, :275] for layer in scene[:2])
    image[:, :, :130] = 0
    kinds = {
        "probabilities": "p.tif",
        "uncertainty": "u.tif",
        "vector": "v.gpkg",
        "preview": "p.png",
    }
    report = apis.predict(
        training_artifacts.model,
        write_raster(tmp_path / "image.tif", image, nodata=0),
        tmp_path / "map.tif",
        write_raster(tmp_path / "dsm.tif", dsm),
        outlines="pixels",
        **{kind: tmp_path / name for kind, name in kinds.items()},
    )
    classes, probabilities, uncertainty = (
        read_raster(tmp_path / name) for name in ("map.tif", "p.tif", "u.tif")
    )
    assert classes.shape == (1, 275, 800) and (classes[..., :130] == 255).all()
    assert np.isnan(probabilities[..., :130]).all() and np.isnan(uncertainty[..., :130]).all()
    np.testing.assert_array_equal(probabilities[..., 130:].argmax(0), classes[0, :, 130:])
    np.testing.assert_allclose(probabilities[..., 130:].sum(0), 1, atol=1e-5)
    np.testing.assert_allclose(uncertainty[0], 1 - probabilities.max(0), atol=1e-6)
    np.testing.assert_array_equal(
        report.pixels, np.bincount(classes[..., 130:].ravel(), minlength=5)
    )
    np.testing.assert_allclose(report.square_metres, report.pixels * 0.25)

    for name in ("map.tif", "p.tif", "u.tif"):
        assert cog_validate(tmp_path / name, strict=True) == (True, [], [])
    with rasterio.open(tmp_path / "map.tif") as file:
        assert (file.crs, file.transform, file.nodata) == (GRID["crs"], GRID["transform"], 255)
        assert file.colormap(1)[1] == (214, 69, 65, 255) and file.tags()["CLASS_1"] == "building"
        assert file.overviews(1)
        overview = file.read(1, out_shape=(138, 400))
    for value in np.unique(overview):  # Averaging would give classes that are absent nearby.
        is_near = ndimage.maximum_filter(classes[0] == value, 5)[::2, ::2]
        assert is_near[overview == value].all()
    names = [node.text for node in ElementTree.parse(tmp_path / "map.tif.aux.xml").iter("Category")]
    assert names == list(report.classes)

    _, _, geometries, (values, titles, _, areas, confidences) = pyogrio.raw.read(
        tmp_path / "v.gpkg"
    )
    top_probabilities = read_raster(tmp_path / "p.tif").max(0)
    mean_confidence = np.average(confidences, weights=areas)
    assert mean_confidence == pytest.approx(np.nanmean(top_probabilities), abs=1e-3)
    outlines = zip(shapely.from_wkb(geometries), values, strict=True)
    np.testing.assert_array_equal(
        rasterize(outlines, (275, 800), 255, transform=GRID["transform"]), classes[0]
    )
    assert len(values) == sum(ndimage.label(classes[0] == value)[1] for value in range(5))
    assert areas.sum() == 275 * 670 / 4 and titles.tolist() == [names[value] for value in values]
    assert read_raster(tmp_path / "p.png").shape[2] == 1608


@needs_gis_libraries
def test_geojson_is_in_longitude_and_latitude(tmp_path, training_artifacts, scene):
    image = training_artifacts.data / "val/images" / SCENE_FILE_NAME
    apis.predict(
        training_artifacts.model,
        image,
        tmp_path / "map.tif",
        vector=tmp_path / "v.geojson",
        outlines="pixels",
    )
    features = json.loads((tmp_path / "v.geojson").read_text())["features"]
    shapes = [
        (transform_geom("EPSG:4326", GRID["crs"], f["geometry"]), f["properties"]["value"])
        for f in features
    ]
    np.testing.assert_array_equal(
        rasterize(shapes, (160, 160), transform=open_raster(image).transform), scene[2]
    )


def test_a_higher_dsm_gives_the_same_map(tmp_path, training_artifacts, scene):
    predict_arrays(training_artifacts, tmp_path, scene[0], scene[1] + 250)
    assert (read_raster(tmp_path / "map.tif")[0] == scene[2]).mean() > 0.999


@pytest.mark.parametrize(
    "name, profile",
    [
        ("a.tif", dict(transform=GRID["transform"] * Affine.rotation(30))),
        ("a.tif", dict(georeferenced=False)),
        ("a.png", dict(georeferenced=False, transform=GRID["transform"], worldfile="YES")),
    ],
)
def test_the_output_has_the_inputs_georeference(tmp_path, training_artifacts, scene, name, profile):
    write_raster(tmp_path / name, scene[0][:, :20, :33], **profile)
    (tmp_path / f"{name}.aux.xml").unlink(missing_ok=True)
    apis.predict(
        training_artifacts.model,
        tmp_path / name,
        tmp_path / "map.tif",
        write_raster(tmp_path / "d.tif", scene[1][:, :20, :33], False),
    )
    result = open_raster(tmp_path / "map.tif")
    assert result.shape == (20, 33) and result.crs == open_raster(tmp_path / name).crs
    assert result.transform.almost_equals(profile.get("transform", Affine.identity()))


def test_areas_are_true_in_web_mercator(tmp_path, training_artifacts, scene):
    at_60_north = from_origin(0, 8_399_738, 1, 1)
    report = predict_arrays(
        training_artifacts, tmp_path, *scene[:2], crs="EPSG:3857", transform=at_60_north
    )
    assert report.square_metres.sum() == pytest.approx(160 * 160 / 4, rel=0.01)


def test_a_png_gives_a_png_and_a_vrt_a_cog(tmp_path, training_artifacts, scene):
    dsm = training_artifacts.data / "val/dsm" / SCENE_FILE_NAME
    apis.predict(
        training_artifacts.model,
        write_raster(tmp_path / "a.png", scene[0], False),
        tmp_path / "m.png",
        dsm,
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "m.png"]
    source = shutil.copy(training_artifacts.data / "val/images" / SCENE_FILE_NAME, tmp_path)
    rasterio.shutil.copy(source, tmp_path / "a.vrt", driver="VRT")
    apis.predict(training_artifacts.model, tmp_path / "a.vrt", tmp_path / "m.tif", dsm)
    for name in ("m.png", "m.tif"):
        np.testing.assert_array_equal(read_raster(tmp_path / name)[0], scene[2])
    with pytest.raises(InputError, match=r"is the input .* too"):
        apis.predict(training_artifacts.model, tmp_path / "a.vrt", source, dsm, overwrite=True)


def test_a_scene_of_nodata_gives_a_map_of_nodata(tmp_path, training_artifacts, scene):
    assert not predict_arrays(
        training_artifacts, tmp_path, scene[0] * 0, scene[1] * np.nan, nodata=0
    ).pixels.any()
    assert (read_raster(tmp_path / "map.tif") == 255).all()


@pytest.mark.parametrize("options", [dict(flips=True), dict(samples=3), dict(steps=5)])
def test_options_change_the_probabilities_but_little_of_the_map(
    tmp_path, training_artifacts, scene, options
):
    image = training_artifacts.data / "val/images" / SCENE_FILE_NAME
    for name, settings in (("plain", {}), ("other", options)):
        apis.predict(
            training_artifacts.model,
            image,
            tmp_path / f"{name}.tif",
            probabilities=tmp_path / name,
            **settings,
        )
    default, modified = (
        read_raster(tmp_path / name / "district3_probabilities.tif") for name in ("plain", "other")
    )
    assert not np.array_equal(default, modified) and (modified.argmax(0) == scene[2]).mean() > 0.9
    np.testing.assert_allclose(modified.sum(0), 1, atol=1e-5)


@needs_gis_libraries
def test_failed_scene_does_not_stop_others_and_rerun_skips_finished_maps(
    tmp_path, training_artifacts, scene
):
    directory, out = (
        shutil.copytree(training_artifacts.data / "val", tmp_path / "val"),
        tmp_path / "val/images/maps",
    )
    corrupt_path = directory / "images/district4.tif"
    original_bytes = corrupt_path.read_bytes()
    corrupt_path.write_bytes(original_bytes[: len(original_bytes) // 2])
    with pytest.raises(
        apis.MappingError, match=r"(?s)1 of 3 scenes failed.*district4\.tif is truncated"
    ):
        apis.predict(training_artifacts.model, directory, out)
    assert sorted(p.name for p in out.iterdir() if p.suffix != ".xml") == [
        SCENE_FILE_NAME,
        "district5.tif",
    ]

    corrupt_path.write_bytes(original_bytes)
    written = (out / SCENE_FILE_NAME).stat().st_mtime_ns
    report = apis.predict(training_artifacts.model, directory, out)
    assert report.written == [out / "district4.tif"] and report.pixels.sum() == 3 * 160 * 160
    apis.predict(training_artifacts.model, directory, out, vector=out, uncertainty=out)
    assert (out / SCENE_FILE_NAME).stat().st_mtime_ns == written and len(
        list(out.glob("*.gpkg"))
    ) == 3
    with pytest.raises(InputError, match="--overwrite"):
        apis.predict(training_artifacts.model, directory, out, flips=True)
    assert (
        len(
            apis.predict(
                training_artifacts.model, directory, out, flips=True, overwrite=True
            ).written
        )
        == 3
    )


def test_inputs_and_unrelated_files_are_not_overwritten(tmp_path, training_artifacts):
    directory = shutil.copytree(training_artifacts.data / "val", tmp_path / "val")
    image, existing_path = (
        directory / "images" / SCENE_FILE_NAME,
        write_raster(tmp_path / "existing.tif", np.ones((2, 2), "uint8")),
    )
    (tmp_path / "link.tif").symlink_to(image)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.tif")}
    for out in (image, image.parent, directory / "dsm", tmp_path / "link.tif"):
        with pytest.raises(InputError, match=r"is the input .* too"):
            apis.predict(training_artifacts.model, image, out, overwrite=True)
    with pytest.raises(InputError, match="--overwrite"):
        apis.predict(training_artifacts.model, image, existing_path)
    with pytest.raises(InputError, match="another output too"):
        apis.predict(
            training_artifacts.model, image, tmp_path / "a.tif", uncertainty=tmp_path / "a.tif"
        )
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.tif")}


@needs_gis_libraries
def test_duplicate_input_and_stale_polygons_do_not_count_as_finished(
    tmp_path, training_artifacts, scene
):
    first, dsm = (
        write_raster(tmp_path / "a.png", scene[0], False),
        training_artifacts.data / "val/dsm" / SCENE_FILE_NAME,
    )
    duplicate, out = shutil.copy2(first, tmp_path / "b.png"), tmp_path / "map.tif"
    apis.predict(training_artifacts.model, first, out, dsm, vector=tmp_path / "v.gpkg")
    with pytest.raises(InputError, match="--overwrite"):
        apis.predict(training_artifacts.model, duplicate, out, dsm)
    apis.predict(training_artifacts.model, duplicate, out, dsm, overwrite=True)
    with pytest.raises(InputError, match=r"v\.gpkg exists"):
        apis.predict(training_artifacts.model, duplicate, out, dsm, vector=tmp_path / "v.gpkg")
    with pytest.raises(InputError, match="only if all have a georeference"):
        apis.predict(training_artifacts.model, [first, duplicate], tmp_path / "maps", dsm)


def test_two_ranks_share_the_scenes_and_continue_after_a_failure(
    tmp_path, training_artifacts, scene
):
    directory = shutil.copytree(training_artifacts.data / "val", tmp_path / "val")
    (directory / "images/a.tif").touch()
    launcher = [
        sys.executable,
        REPO / "tools/launch.py",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc_per_node=2",
    ]
    result = run_command(
        *launcher,
        "-m",
        "mmseg_diff",
        "predict",
        training_artifacts.model,
        directory,
        "--out",
        tmp_path / "maps",
    )
    assert result.returncode == 1 and "1 of 4 scenes failed" in result.stderr
    assert result.stdout.count("Wrote") == 3 and result.stdout.count("hectares") == 1
    np.testing.assert_array_equal(read_raster(tmp_path / "maps" / SCENE_FILE_NAME)[0], scene[2])


@given(st.integers(2, 30), st.integers(0, 99))
def test_compute_argmax_matches_numpy_including_ties(classes, seed):
    values = torch.randint(
        4, (classes, 5, 6), generator=torch.Generator().manual_seed(seed)
    ).float()
    np.testing.assert_array_equal(compute_argmax(values), values.numpy().argmax(0))


def test_parallel_and_sequential_mapping_give_the_same_maps(
    tmp_path, training_artifacts, scene, monkeypatch
):
    monkeypatch.setattr(mapper, "DataLoader", loader_spy := Mock(wraps=mapper.DataLoader))
    image, dsm, _ = scene
    for index in range(20):
        for directory, values in (("images", image), ("dsm", dsm)):
            write_raster(tmp_path / directory / f"{index:02}.tif", values[:, index:, :60])
    (tmp_path / "images/07.tif").write_bytes(b"")
    original_thread_count, reports = torch.get_num_threads(), []
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        try:
            with pytest.raises(apis.MappingError, match=r"07\.tif is empty") as failure:
                apis.predict(
                    training_artifacts.model,
                    tmp_path / "images",
                    tmp_path / str(thread_count),
                    device="cpu",
                )
        finally:
            torch.set_num_threads(original_thread_count)
        reports.append(failure.value.report)
    assert loader_spy.call_count == (sys.platform == "linux")
    assert len(reports[1].written) == 19
    for first, second in zip(*(report.written for report in reports), strict=True):
        assert np.array_equal(read_raster(first), read_raster(second))
