import shutil

import numpy as np
import pytest
import rasterio
import torch
from helpers import read_raster, write_raster

from mmseg_diff import apis, cli
from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.errors import InputError
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.scene_files import Scene


@pytest.fixture
def image(tmp_path, training_artifacts):
    """A 320 px image with no dsm directory beside it."""
    source = next(training_artifacts.data.glob("val/images/*.tif"))
    with rasterio.open(source) as raster:
        grid = {"crs": raster.crs, "transform": raster.transform}
    return write_raster(tmp_path / "flight/a.tif", np.tile(read_raster(source), (2, 2)), **grid)


def write_dsm(image, heights):
    with rasterio.open(image) as raster:
        grid = {"crs": raster.crs, "transform": raster.transform}
    return write_raster(image.parents[1] / "heights.tif", heights.astype(np.float32), **grid)


def test_a_forgotten_dsm_is_an_error_and_none_is_reported(
    tmp_path, training_artifacts, image, capsys
):
    with pytest.raises(InputError, match=r"a\.tif has no DSM.*--dsm none"):
        apis.predict(training_artifacts.model, image, tmp_path / "map.tif")
    arguments = [str(training_artifacts.model), str(image), "--out", str(tmp_path / "map.tif")]
    for _ in range(2):  # The second call finds the map finished.
        cli.main(["predict", *arguments, "--dsm", "none"])
        assert "100.0% of the pixels had no height" in capsys.readouterr().out


@pytest.mark.parametrize("value", [np.nan, -9999, 0, 412])
def test_a_dsm_without_information_equals_none(tmp_path, training_artifacts, image, value):
    dsm = write_dsm(image, np.full((320, 320), value))
    report = apis.predict(training_artifacts.model, image, tmp_path / "actual.tif", dsm)
    apis.predict(training_artifacts.model, image, tmp_path / "expected.tif", "none")
    assert report.without_height == {image: 1}
    assert (read_raster(tmp_path / "actual.tif") == read_raster(tmp_path / "expected.tif")).all()


def test_a_large_gap_reaches_the_network_as_no_real_height(tmp_path, training_artifacts, image):
    heights = np.zeros((320, 320))
    heights[20:40, 10:30], heights[100:103, 10:13], heights[:, 48:] = 8, np.nan, np.nan
    dsm = write_dsm(image, heights)
    report = apis.predict(training_artifacts.model, image, tmp_path / "map.tif", dsm)
    assert report.pixels_without_height / 320**2 == pytest.approx(0.85, abs=0.02)

    model = load_model(training_artifacts.model)
    reader = SceneReader(Scene("a", image, dsm), model.inputs.bands)
    pixels = torch.from_numpy(reader.read(reader.region))
    assert pixels[-1, :, :48].isfinite().all() and pixels[-1, :, 56:].isnan().all()
    pixels[-1, 0, 0] = -1000
    normalised = model.segmentor.normalise(pixels[None])[0, -1]
    assert normalised[:, 56:].max() < normalised[:, :48].min()


def test_a_model_that_always_had_height_refuses_none(tmp_path, training_artifacts, image):
    checkpoint = read_checkpoint(training_artifacts.model)
    for part in ("model", "inputs"):
        del checkpoint["mmseg_diff"][part]["bands"]["height_optional"]
    torch.save(checkpoint, tmp_path / "earlier.pth")
    with pytest.raises(InputError, match=r"earlier\.pth .* cannot map without it"):
        apis.predict(tmp_path / "earlier.pth", image, tmp_path / "map.tif", "none")
    paper_config = apis.init(training_artifacts.data, tmp_path / "paper.py", "pkdiff")
    assert "height_optional=False" in paper_config.read_text()


def test_a_training_scene_may_lack_most_of_its_heights(tmp_path, training_artifacts):
    data = shutil.copytree(training_artifacts.data, tmp_path / "data")
    with rasterio.open(next(data.glob("train/dsm/*.tif")), "r+") as raster:
        raster.write(np.full((140, 160), np.nan, np.float32), 1, window=((0, 140), (0, 160)))
    report = apis.check(apis.init(data, tmp_path / "a.py"), tmp_path / "sheet.png")
    assert not report.findings.problems
    assert any("uses the image alone" in note for note in report.findings.notes)
