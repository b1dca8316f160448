"""Core counts, thread settings and the start-up of commands."""

import os
import re
import sys

import numpy as np
import pytest
from helpers import make_noise_image, read_raster, run_command, write_raster
from stored_models import read_fixture, write_model

from mmseg_diff import apis, cores, process

SRUN_VARIABLES = dict(SLURM_CPUS_ON_NODE=20, SLURM_STEP_NUM_TASKS=8, SLURM_STEP_NUM_NODES=2)


@pytest.mark.parametrize(
    "affinity_count, variables, expected",
    [
        (32, {}, 32),
        (32, dict(LOCAL_WORLD_SIZE=4), 8),
        (5, dict(SRUN_VARIABLES, SLURM_CPUS_PER_TASK=5), 5),  # srun binds each task to its cores.
        (128, dict(SRUN_VARIABLES, SLURM_CPUS_PER_TASK=5), 5),  # It binds nothing.
        (20, SRUN_VARIABLES, 5),
        (128, dict(SLURM_CPUS_ON_NODE=16, SLURM_CPUS_PER_TASK=16, LOCAL_WORLD_SIZE=4), 4),
        (2, dict(LOCAL_WORLD_SIZE=4), 1),
    ],
)
def test_cores_are_divided_among_ranks_once(monkeypatch, affinity_count, variables, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity_count), raising=False)
    monkeypatch.setattr(os, "environ", {key: str(value) for key, value in variables.items()})
    monkeypatch.setattr(cores, "_read_cpu_quota", lambda: 1000)
    assert cores.count_rank_cores() == expected


V1_GROUPS = "4:cpu,cpuacct:/job/step\n3:cpuset:/\n0::/\n"


@pytest.mark.parametrize(
    "groups, files, variables, expected",
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, {}, 3),
        ("0::/\n", {"cpu.max": "max 100000\n"}, {}, 32),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, {}, 32),
        ("0::/\n", {"cpu.max": "800000 100000\n"}, {"LOCAL_WORLD_SIZE": "4"}, 2),
        ("0::/a/b\n", {"a/cpu.max": "100000 50000", "a/b/cpu.max": "400000 100000"}, {}, 2),
        (V1_GROUPS, {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, {}, 1),
        (V1_GROUPS, {"cpu/job/cpu.cfs_quota_us": "4", "cpu/job/cpu.cfs_period_us": "1"}, {}, 4),
        (V1_GROUPS, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {}, 32),
        (None, {}, {}, 32),
    ],
)
def test_cgroup_quota_limits_cores(monkeypatch, tmp_path, groups, files, variables, expected):
    for name, text in (files | ({"groups": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_CGROUP_LIST_PATH", tmp_path / "groups")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(os, "environ", variables)
    assert cores.count_rank_cores() == expected


@pytest.mark.parametrize(
    "variables, core_count, expected_keys",
    [
        ({}, 8, {"GOMP_SPINCOUNT", "KMP_BLOCKTIME"}),
        ({}, 3, {"GOMP_SPINCOUNT", "KMP_BLOCKTIME", "OMP_NUM_THREADS"}),
        ({"OMP_WAIT_POLICY": "ACTIVE"}, 3, {"OMP_WAIT_POLICY", "OMP_NUM_THREADS"}),
        ({"GOMP_SPINCOUNT": "7", "OMP_NUM_THREADS": "5"}, 3, {"GOMP_SPINCOUNT", "OMP_NUM_THREADS"}),
    ],
)
def test_thread_defaults_keep_user_settings(monkeypatch, variables, core_count, expected_keys):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(process, "count_rank_cores", lambda: core_count)
    process.tune_threads()
    assert os.environ.keys() == expected_keys
    assert variables.items() <= os.environ.items()


def test_predict_command_imports_no_unused_library(tmp_path):
    """If this fails after an upgrade, find the importer with ``python -X importtime``."""
    model = write_model(tmp_path / "model.pth", read_fixture(2)["pkdiff_fast"])
    image, dsm = tmp_path / "image.tif", tmp_path / "dsm.tif"
    write_raster(image, make_noise_image())
    write_raster(dsm, np.random.default_rng(0).uniform(0, 9, (48, 64)).astype("float32"))
    result = run_command(
        *(sys.executable, "-X", "importtime", "-m", "mmseg_diff", "predict", model, image),
        *("--dsm", dsm, "--device", "cpu", "--out", tmp_path / "actual.tif"),
        PYTHONUNBUFFERED="",
    )
    assert result.returncode == 0, result.stderr[-2000:]
    assert "hectares" in result.stdout
    imported_modules = set(re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.MULTILINE))
    assert "torch" in imported_modules
    assert not imported_modules & {
        *("ftfy", "huggingface_hub", "mmpretrain", "scipy.optimize", "scipy.stats", "sympy"),
        *("matplotlib", "torch._dynamo", "torch.distributed.fsdp", "triton"),
    }
    apis.predict(model, image, tmp_path / "expected.tif", dsm, device="cpu")
    actual, expected = (read_raster(tmp_path / f"{name}.tif") for name in ("actual", "expected"))
    np.testing.assert_array_equal(actual, expected)
