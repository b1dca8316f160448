import numpy as np
import pytest
import torch
from PIL import Image

from mmseg_diff import apis
from mmseg_diff.engine import denoising_strip
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.engine.visualisation import draw_scene_figure
from mmseg_diff.errors import FileError
from mmseg_diff.geo.writers import pictures

PALETTE = [(255, 0, 0), (0, 0, 255)]


@pytest.mark.parametrize(
    "labels, expected_captions, expected_key",
    [
        (None, ["Prediction"], []),
        ([255] * 6, ["Prediction"], []),
        (
            [1, 0, 0, 1, 0, 255],
            ["Label", "Prediction", "Errors: 25.0% of labelled pixels"],
            ["error (correct pixels are pale)"],
        ),
    ],
)
def test_figure_captions_and_key(monkeypatch, labels, expected_captions, expected_key):
    monkeypatch.setattr(pictures, "compose_figure", lambda *arguments, **options: arguments)
    optical, predicted = np.float32([[[np.nan, 1, 2, 3, 4, 5]]]), np.uint8([[0, 0, 0, 1, 1, 1]])
    ground_truth = labels and np.uint8([labels])
    _, panels, key = draw_scene_figure("x", optical, predicted, ground_truth, "ab", PALETTE)
    assert [caption for caption, _ in panels] == ["Image", *expected_captions]
    assert [name for name, _ in key] == ["a", "b", *expected_key, "unlabelled or no data"]


def test_the_last_panel_is_the_models_output(training_artifacts):
    model = load_model(training_artifacts.model, tuned=False).segmentor
    generator = np.random.default_rng(0)
    pixels = generator.uniform(0, 200, (4, 37, 50)).astype(np.float32)
    palette = generator.integers(256, size=(model.num_classes, 3))
    panels = denoising_strip.draw_denoising_panels(model, pixels, palette)
    assert {picture.shape for _, picture in panels} == {(37, 50, 3)}
    probabilities = model(torch.from_numpy(pixels)[None]).softmax(1)[0].detach().numpy()
    assert np.allclose(panels[-1][1], probabilities.transpose(1, 2, 0) @ palette, atol=1)


def test_testing_and_python_write_the_same_strip(tmp_path, training_artifacts):
    data, config, model = training_artifacts
    strip_path = tmp_path / "pictures/district3_denoising.png"
    strip_path.parent.mkdir()
    strip_path.write_text("a user's file")
    with pytest.raises(FileError, match="--overwrite"):
        apis.test(config, model, tmp_path / "run", show_dir=strip_path.parent)
    image, dsm = data / "val/images/district3.tif", data / "val/dsm/district3.tif"
    with pytest.raises(FileError, match="--overwrite"):
        denoising_strip.write_denoising_strip(model, image, strip_path, dsm)
    denoising_strip.write_denoising_strip(model, image, strip_path, dsm, overwrite=True)
    expected = np.array(Image.open(strip_path), int)
    strip_path.write_bytes(strip_path.read_bytes()[:2048])  # The test must write it again.
    apis.test(config, model, tmp_path / "run", show_dir=strip_path.parent)
    assert np.abs(np.array(Image.open(strip_path)) - expected).mean() < 0.5
