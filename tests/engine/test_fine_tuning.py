import shutil

import numpy as np
import pytest
import rasterio
import torch
from helpers import read_weights

from mmseg_diff import apis
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.geo.inputs import InputSpec


def change_rasters(paths, change):
    for path in paths:
        with rasterio.open(path, "r+") as raster:
            raster.write(change(raster.read()).astype(raster.dtypes[0]))


@pytest.fixture
def data(tmp_path, training_artifacts):
    """A darker town with no class table, in which class 3 is labelled as class 2."""
    ignore = shutil.ignore_patterns("classes.csv")
    data = shutil.copytree(training_artifacts.data, tmp_path / "data", ignore=ignore)
    change_rasters(data.glob("*/images/*.tif"), lambda pixels: pixels * 0.95)
    change_rasters(data.glob("*/labels/*.tif"), lambda labels: np.where(labels == 3, 2, labels))
    return data


def test_the_model_keeps_its_inputs_and_statistics_and_its_drift_is_bounded(
    tmp_path, data, training_artifacts
):
    start = training_artifacts.model
    config = apis.init(data, tmp_path / "tuned.py", iters=24, batch_size=2, start_from=start)
    options = {"train_dataloader.dataset.window_size": 32, "custom_hooks.0.decay": 0.5}
    tuned = apis.train(config, tmp_path / "tuned", cfg_options=options)
    assert load_model(tuned).inputs == load_model(start).inputs
    plain = apis.train(config, tmp_path / "plain", cfg_options=options | {"custom_hooks": []})

    def measure_drift(path, suffix):
        before, after = read_weights(start), read_weights(path)
        keys = [key for key in before if key.endswith(suffix)]
        return torch.cat([(after[key] - before[key]).flatten() for key in keys]).norm()

    assert measure_drift(tuned, "running_mean") == 0 < measure_drift(plain, "running_mean")
    assert 0 < measure_drift(tuned, "weight") < measure_drift(plain, "weight") / 2


def test_equal_codes_of_another_meaning_start_a_new_task(tmp_path, data, training_artifacts):
    change_rasters(data.glob("*/labels/*.tif"), lambda labels: (labels + 1) % 3)
    path = apis.init(data, tmp_path / "tuned.py", start_from=training_artifacts.model)
    config, start_inputs = load_config(path), load_model(training_artifacts.model).inputs
    inputs = InputSpec.from_dict(config.bands, config.legend)
    assert len(inputs.legend.classes) == 3 and inputs.bands.mean != start_inputs.bands.mean
    assert "custom_hooks" not in config and "in its classes" in path.read_text()


def test_another_network_trains_at_the_full_rate(tmp_path, data, training_artifacts):
    path = apis.init(data, tmp_path / "a.py", "unetformer", start_from=training_artifacts.model)
    assert "FineTuneHook" not in path.read_text()
