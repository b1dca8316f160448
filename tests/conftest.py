import os
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings

from mmseg_diff.process import tune_allocator

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Two test processes share the cores.
tune_allocator()  # As the commands do.
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def device():
    """The device that the commands choose. ``CUDA_VISIBLE_DEVICES=`` makes it the CPU."""
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("MMSEG_DIFF_DATA", "unset"))
    if not directory.is_dir():
        pytest.skip("MMSEG_DIFF_DATA does not name a directory of real imagery")
    return directory


@pytest.fixture(scope="session")
def mmseg_scope():
    from mmengine.registry import init_default_scope

    import mmseg_diff.plugin  # noqa: F401

    init_default_scope("mmseg")


@pytest.fixture(scope="session")
def training_artifacts(tmp_path_factory):
    """A small town, its config, and a PKDiff-Fast trained on it for a few seconds."""
    from helpers import TrainingArtifacts, write_small_town

    from mmseg_diff import apis

    root = tmp_path_factory.mktemp("town")
    config = write_small_town(root)
    return TrainingArtifacts(root / "data", config, apis.train(config, root / "run"))


@pytest.fixture
def short_timing(monkeypatch):
    """Make a report time each model with one call, instead of for three seconds."""
    from mmseg_diff.report import page

    monkeypatch.setattr(page, "measure_cost", partial(page.measure_cost, seconds=0))
