import multiprocessing
import random
from dataclasses import FrozenInstanceError
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmengine.config import Config

from mmseg_diff import apis, config_path, process
from mmseg_diff.engine.configuration import check_input_copies, load_config
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.engine.work_directory import choose_work_directory
from mmseg_diff.errors import ConfigError
from mmseg_diff.geo.inputs import InputSpec

POTSDAM = config_path("pkdiff/potsdam.py")
LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


def test_an_option_reaches_every_copy():
    cfg = load_config(POTSDAM, {"bands.height": "absolute", "data_root": "elsewhere"})
    datasets = [cfg[loader].dataset for loader in LOADERS]
    owners = [cfg.model, *datasets, cfg.test_pipeline[0], datasets[2].pipeline[0]]
    assert [owner.bands.height for owner in owners] == ["absolute"] * 6
    assert [dataset.data_root for dataset in datasets] == ["elsewhere"] * 3


def test_a_legend_option_sets_the_class_count(training_artifacts):
    cfg = load_config(training_artifacts.config, {"legend.classes": ["a", "b"]})
    assert cfg.model.decode_head.num_classes == 2
    assert cfg.val_dataloader.dataset.legend.classes == ["a", "b"]


@pytest.mark.parametrize(
    "options",
    [
        {"model.bands.height": "absolute"},
        {"train_dataloader.dataset.bands.height": "absolute"},
        {"test_dataloader.dataset.bands.mean": [1, 2, 3]},
        {"val_dataloader.dataset.bands.height": None},
        {"bands.hieght": "absolute"},
        {"legend.classes": ["a", "b"]},
    ],
)
def test_disagreeing_or_misspelt_copies_are_refused(options):
    with pytest.raises(ConfigError):
        load_config(POTSDAM, options)


def test_copies_may_be_set_one_by_one_and_test_scenes_may_have_another_dsm():
    keys = ["model", *(f"{loader}.dataset" for loader in LOADERS)]
    assert load_config(POTSDAM, {f"{key}.bands.height": None for key in keys}).bands.height is None
    cfg = load_config(POTSDAM, {"test_dataloader.dataset.bands.height": "absolute"})
    assert cfg.model.bands.height == "above_ground"


def test_an_option_that_mmsegs_tools_leave_without_effect_is_refused():
    cfg = Config.fromfile(POTSDAM)
    cfg.merge_from_dict({"bands.height": "absolute"})
    with pytest.raises(ConfigError, match=r"but model\.bands is"):
        check_input_copies(cfg)


def test_the_model_file_holds_the_input_that_init_described(training_artifacts):
    cfg = load_config(training_artifacts.config)
    inputs = load_model(training_artifacts.model).inputs
    assert inputs == InputSpec.from_dict(cfg.bands, cfg.legend)
    assert inputs.bands.pixel_metres == 0.5 and inputs.legend.values is not None


def test_window_settings_are_checked_and_immutable(training_artifacts):
    model = load_model(training_artifacts.model).segmentor
    with pytest.raises(FrozenInstanceError):
        model.test_cfg.overlap = 0.5
    for settings in ({"overlpa": 0.5}, {"overlap": 1}, {"blend": "mean"}, {"mode": "tile"}):
        with pytest.raises(ConfigError, match=next(iter(settings))):
            model.test_cfg = settings


def test_configs_of_one_name_keep_separate_work_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["pkdiff/vaihingen", "rndiff/vaihingen", "baselines/unet/vaihingen"]
    paths = [Path(config_path(f"{name}.py")) for name in [*names, "lulc_segnet/tarim_ddpm"]]
    expected = ["vaihingen", "rndiff_vaihingen", "baselines_unet_vaihingen", "tarim_ddpm"]
    assert [choose_work_directory(path).name for path in paths] == expected
    assert [choose_work_directory(path).name for path in paths[::-1]] == expected[::-1]
    assert choose_work_directory(tmp_path / "survey.py") == Path("work_dirs/survey")


def test_library_calls_leave_the_process_unchanged(tmp_path, training_artifacts, monkeypatch):
    def read_settings():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
        threads = cv2.getNumThreads(), torch.get_num_threads()
        start_method = multiprocessing.get_start_method(allow_none=True)
        return str(generators[:2]), generators[2].tolist(), threads, start_method, cudnn.benchmark

    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", False)
    monkeypatch.setattr(process, "ctypes", None)  # tune_allocator would raise.
    cv2.setNumThreads(3)
    expected = read_settings()
    model = apis.train(training_artifacts.config, tmp_path, cfg_options={"train_cfg.max_iters": 1})
    assert read_settings() == expected
    apis.predict(model, training_artifacts.data / "val/images/district3.tif", tmp_path / "map.tif")
    assert read_settings()[2:] == expected[2:]  # Building a model draws from torch's generator.
