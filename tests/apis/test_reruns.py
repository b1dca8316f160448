"""Reruns and concurrent runs of ``predict``, on 24 px tiles."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
import rasterio
from helpers import read_raster, write_raster
from rasterio.transform import from_origin

from mmseg_diff import apis
from mmseg_diff.errors import InputError
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.mapping import model_setup, reruns
from mmseg_diff.mapping.locks import lock_outputs

OUTPUT_NAMES = {
    "out": "map.tif",
    "probabilities": "p.tif",
    "uncertainty": "u.tif",
    "preview": "p.png",
    "vector": "v.gpkg",
}
load_cached_model = cache(model_setup.load_model)
needs_locks = pytest.mark.skipif(sys.platform == "win32", reason="flock is a POSIX call")


@pytest.fixture
def predict(training_artifacts, tmp_path, monkeypatch):
    """``apis.predict`` with its model, in a directory with the images and DSMs a.tif and b.tif."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model_setup, "load_model", load_cached_model)
    for directory in ("images", "dsm"):
        values = read_raster(training_artifacts.data / "val" / directory / "district3.tif")
        for index, name in enumerate(("a.tif", "b.tif")):
            grid = from_origin(500_000 + 100 * index, 5_400_000, 0.5, 0.5)
            write_raster(
                Path(directory, name), values[:, :24, 24 * index :][..., :24], transform=grid
            )
    return partial(apis.predict, training_artifacts.model, device="cpu")


@pytest.mark.parametrize(
    "option, name",
    [*OUTPUT_NAMES.items(), ("out", "m.png"), ("preview", "p.jpg"), ("vector", "v.geojson")],
)
def test_only_the_complete_output_of_the_same_scene_is_finished(predict, option, name):
    if option == "vector":
        pytest.importorskip("pyogrio")

    def map_scene(stem):
        return predict(f"images/{stem}.tif", **{"out": f"{stem}/m.tif", option: f"{stem}/{name}"})

    map_scene("a"), map_scene("b")
    path, other_content = Path("a", name), Path("b", name).read_bytes()
    content = path.read_bytes()
    for invalid_content in (
        b"",
        b"notes",
        content[: len(content) // 2],
        content[:-9],
        other_content,
    ):
        path.write_bytes(invalid_content)
        with pytest.raises(InputError, match=rf"{name} exists.*--overwrite"):
            map_scene("a")
        assert path.read_bytes() == invalid_content
    path.write_bytes(content)
    assert map_scene("a").skipped


def test_one_kind_of_output_does_not_count_as_another(predict):
    predict("images/a.tif", "map.tif", uncertainty="u.tif")
    for options in (dict(probabilities="u.tif"), dict(uncertainty="u.tif", measure="entropy")):
        with pytest.raises(InputError, match=r"u\.tif exists"):
            predict("images/a.tif", "map.tif", **options)


def test_no_link_makes_an_input_replaceable(predict):
    os.makedirs("dtm")
    shutil.copy("dsm/a.tif", "dtm/a.tif")
    Path("parts.py").touch()
    for index, source in enumerate(["images/a.tif", "dsm/a.tif", "dtm/a.tif", "parts.py"]):
        os.link(source, f"{index}.tif")
        with pytest.raises(InputError, match=rf"is the input .*{Path(source).name} too"):
            predict("images/a.tif", f"{index}.tif", overwrite=True, imports=["parts.py"])


@pytest.mark.parametrize("suffix", [".aux.xml", ".ovr"])
def test_a_users_sidecar_beside_a_new_output_needs_overwrite(predict, suffix):
    content = "<PAMDataset><SRS>EPSG:2154</SRS></PAMDataset>" if suffix == ".aux.xml" else "II*"
    (sidecar := Path(f"map.tif{suffix}")).write_text(content)
    with pytest.raises(InputError, match=f"{sidecar} exists"):
        predict("images/a.tif", "map.tif")
    assert sidecar.read_text() == content
    assert predict("images/a.tif", "map.tif", overwrite=True).written


@pytest.mark.parametrize("name", ["map.tif", "map.png"])
def test_deleted_outputs_are_written_again_despite_their_sidecars(predict, name):
    predict("images/a.tif", name, uncertainty="u.tif")
    for path in (name, "u.tif"):
        with rasterio.open(path) as raster:
            raster.stats()
        os.remove(path)
    assert predict("images/a.tif", name, uncertainty="u.tif").written
    assert open_raster(name).transform == open_raster("images/a.tif").transform


def test_earlier_outputs_among_the_inputs_are_not_mapped(predict, caplog):
    predict("images", "images/old", png=True, uncertainty="images/old", preview="images/old")
    predict("images/a.tif", "images/a.png", preview="images/view.jpg")
    assert predict("images", "maps").written == [Path("maps/a.tif"), Path("maps/b.tif")]
    assert "images/a.png" in caplog.text and "view.jpg" in caplog.text


def test_an_image_in_the_output_directory_is_an_input(predict):
    os.makedirs("images/north")
    shutil.copy("images/b.tif", "images/north/a.tif")
    with pytest.raises(InputError, match="is the input"):
        predict("images", "images/north", overwrite=True)


def test_dsms_are_found_by_extent_and_an_ambiguity_fails_one_scene(predict):
    expected = predict("images", "expected").written
    os.rename("dsm/a.tif", "dsm/2.tif"), os.rename("dsm/b.tif", "dsm/1.tif")
    for path, expected_path in zip(predict("images", "maps").written, expected, strict=True):
        np.testing.assert_array_equal(read_raster(path), read_raster(expected_path))
    shutil.copy("dsm/1.tif", "dsm/3.tif")
    with pytest.raises(apis.MappingError, match=r"(?s)1 of 2 scenes failed.*both cover"):
        predict("images", "maps")


def test_dsm_scale_converts_the_heights(predict):
    predict("images/a.tif", "expected.tif", probabilities="p.tif")
    write_raster(Path("quarters.tif"), read_raster("dsm/a.tif") * 4)
    predict("images/a.tif", "map.tif", "quarters.tif", dsm_scale=0.25, probabilities="q.tif")
    np.testing.assert_allclose(read_raster("q.tif"), read_raster("p.tif"), atol=1e-4)


def test_height_and_scale_options_count_in_the_signature(predict):
    predict("images/a.tif", "map.tif")
    write_raster(Path("terrain.tif"), np.full((24, 24), 200, np.float32))
    for options in (dict(dtm="terrain.tif"), dict(native_pixels=True), dict(dsm_scale=2)):
        with pytest.raises(InputError, match="was not made from"):
            predict("images/a.tif", "map.tif", **options)


@needs_locks
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("second_image", ["a", "b"])
def test_only_one_of_two_concurrent_jobs_writes_a_file(
    predict, monkeypatch, second_image, overwrite
):
    barrier = Barrier(2, timeout=60)

    def lock_together(paths):
        barrier.wait()
        return lock_outputs(paths)

    def map_scene(stem):
        try:
            return len(predict(f"images/{stem}.tif", "out/map.tif", overwrite=overwrite).written)
        except apis.MappingError:
            return -1

    predict("images/a.tif", "out/map.tif" if overwrite else "other.tif")
    monkeypatch.setattr(reruns, "lock_outputs", lock_together)
    with ThreadPoolExecutor(2) as executor:
        written_counts = list(executor.map(map_scene, stems := ["a", second_image]))
    assert sorted(written_counts) == [0 if second_image == "a" else -1, 1]
    first_image = f"images/{stems[written_counts.index(1)]}.tif"
    assert open_raster("out/map.tif").transform == open_raster(first_image).transform
    assert sorted(os.listdir("out")) == ["map.tif", "map.tif.aux.xml"]


def test_outputs_of_release_0_2_are_outdated_and_are_not_inputs(predict):
    path = write_raster(Path("images/maps/a.tif"), np.zeros((24, 24), np.uint8))
    with rasterio.open(path, "r+") as raster:
        raster.update_tags(MMSEG_DIFF_SIGNATURE="0123456789ab")
    write_raster(Path("images/maps/a_preview.png"), np.zeros((3, 9, 9), np.uint8), False)
    with pytest.raises(apis.MappingError, match=r"(?s)1 of 2 .*this release.*--overwrite") as error:
        predict("images", "images/maps")
    names = "".join(f"<Category>{name}</Category>" for name in error.value.report.classes)
    Path(f"{path}.aux.xml").write_text(
        f'<PAMDataset><PAMRasterBand band="1"><CategoryNames>{names}</CategoryNames>'
        "</PAMRasterBand></PAMDataset>"
    )
    path.unlink(), Path("images/maps/a_preview.png").unlink()
    assert predict("images", "images/maps").written == [path]
