import json

import numpy as np
import onnx
import onnxruntime
import pytest
import rasterio
import torch
from helpers import REPO, RGB, read_raster
from stored_models import read_fixture, write_model

from mmseg_diff import apis
from mmseg_diff.cli import main
from mmseg_diff.engine.deepness import DeepnessInput, build_metadata
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.errors import InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.height import height_of_array
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import Legend


def test_onnxruntime_agrees_with_torch_at_any_window(tmp_path, training_artifacts):
    path = apis.export(training_artifacts.model, tmp_path / "model.onnx")
    session, model = (
        onnxruntime.InferenceSession(path),
        load_model(training_artifacts.model, tuned=False).segmentor,
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[1] == "building"
    assert str(REPO).encode() not in path.read_bytes()
    image, dsm = (
        read_raster(training_artifacts.data / "val" / kind / "district3.tif")
        for kind in ("images", "dsm")
    )
    scene = np.tile(np.vstack([image, height_of_array(dsm[0], model.bands)[None]]), (1, 4, 4))
    scene[:3, :9] = np.nan
    for batch, height, width in ((1, 128, 128), (3, 256, 256), (1, 512, 384)):
        pixels = np.stack([scene[:, i : i + height, :width] for i in range(batch)])
        (probabilities,) = session.run(None, {"pixels": pixels})
        with torch.no_grad():
            expected = model(torch.from_numpy(pixels)).softmax(1).numpy()
        np.testing.assert_allclose(probabilities, expected, atol=1e-3)
        assert (probabilities.argmax(1) == expected.argmax(1)).mean() > 0.999

    with pytest.raises(InputError, match="--overwrite"):
        apis.export(training_artifacts.model, path)
    with pytest.raises(InputError, match="--steps 5 or fewer"):
        apis.export(training_artifacts.model, tmp_path / "long.onnx", steps=64)


def run_as_deepness(path, image):
    """Return the plugin's settings, and the probabilities that it gets for one (C, H, W) tile."""
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    settings = {key: json.loads(value) for key, value in metadata.items()}
    (graph_input,), (graph_output,) = session.get_inputs(), session.get_outputs()
    assert graph_input.shape[2:] == graph_output.shape[2:] == [settings["tile_size"]] * 2
    tiles = np.float32(image.transpose(1, 2, 0)[None, ..., : graph_input.shape[1]] / 255)
    mean, std = (np.float32(settings[f"standardization_{name}"]) for name in ("mean", "std"))
    tiles = ((tiles - mean) / std).transpose(0, 3, 1, 2)
    (probabilities,) = session.run(None, {graph_input.name: tiles})
    return settings, np.where(probabilities < settings["seg_thresh"], 0, probabilities)[0]


def test_a_baseline_exports_for_deepness_at_a_fixed_window(tmp_path, training_artifacts):
    config = apis.init(
        training_artifacts.data, tmp_path / "c.py", "unetformer", iters=1, batch_size=2
    )
    options = {"model.backbone.pretrained": False, "model.backbone.model_name": "resnet10t"}
    model = apis.train(
        config, tmp_path, cfg_options=options | {"train_dataloader.dataset.window_size": 64}
    )
    path = apis.export(model, tmp_path / "model.onnx", window_size=96, target="deepness")
    image_path = training_artifacts.data / "val/images/district3.tif"
    image = read_raster(image_path)[:, :96, :96]
    settings, actual = run_as_deepness(path, np.vstack([image, np.full_like(image[:1], 255)]))
    pixels = torch.from_numpy(np.float32([[*image, np.full((96, 96), np.nan)]]))
    with torch.no_grad():
        expected = load_model(model, tuned=False).segmentor(pixels).softmax(1)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    with rasterio.open(image_path) as raster:
        assert settings["resolution"] == pytest.approx(100 * raster.res[0])
    assert (settings["model_type"], settings["class_names"]["1"]) == ("Segmentor", "building")
    assert 0 < settings["tiles_overlap"] <= 50 and settings["seg_small_segment"] == 0
    graph = onnx.load(path)  # These are the limits of ONNX Runtime 1.17, which the plugin installs.
    assert graph.ir_version <= 9 and max(opset.version for opset in graph.opset_import) <= 20


def test_a_deepness_tile_of_16_bits_with_an_excluded_band_is_restored():
    adapter = DeepnessInput(Bands([900] * 3, [300] * 3, "uint16", excluded=[2, 5]))
    image = np.random.default_rng(0).integers(2**16, size=(1, 4, 8, 8))
    assert adapter.channel_count == 4
    actual = adapter(torch.from_numpy(np.float32(image / 255)))
    np.testing.assert_allclose(actual, image[:, [0, 2, 3]], rtol=1e-6)


def test_deepness_needs_a_pixel_size_and_no_height(tmp_path):
    inputs = InputSpec(Bands(**RGB), Legend(["a", "b"]))
    assert build_metadata("model.pth", inputs, 256, 0.25, 0.3)["resolution"] == "30.0"
    for pixel_size in (None, -1, np.nan):
        with pytest.raises(InputError, match="--pixel-size"):
            build_metadata("model.pth", inputs, 256, 0.25, pixel_size)
    model = write_model(tmp_path / "model.pth", read_fixture(2)["pkdiff_fast"])
    with pytest.raises(SystemExit, match="requires height"):
        main(["export", str(model), "--for", "deepness", "--out", str(tmp_path / "model.onnx")])
