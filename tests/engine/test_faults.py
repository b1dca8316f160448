"""Signals, full disks, unreadable data and terminated ranks."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import REPO, format_options, read_weights, run_command
from kills import (
    check_resumption,
    get_latest_iteration,
    start_training,
    train_to_completion,
    wait_until,
)
from mmengine.hooks import Hook

from mmseg_diff import apis
from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.errors import InputError
from mmseg_diff.geo.scene import ReaderPool

LONG_RUN_OPTIONS = {"train_cfg.max_iters": 10**6, "default_hooks.checkpoint.interval": 2}


def list_child_pids(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


@pytest.mark.parametrize("rank_count, worker_count, kill_count", [(1, 1, 0), (2, 0, 2)])
def test_a_run_resumes_exactly_after_sigterm_and_sigkill(
    tmp_path, training_artifacts, rank_count, worker_count, kill_count
):
    config, max_iters = training_artifacts.config, 32
    options = {"train_cfg.max_iters": max_iters, "model.backbone.drop_path_rate": 0.2}
    if rank_count == 1:
        expected = read_weights(apis.train(config, tmp_path / "uninterrupted", cfg_options=options))
    else:
        expected = train_to_completion(config, tmp_path / "uninterrupted", rank_count, options)

    options |= {"train_dataloader.num_workers": worker_count, "default_hooks.logger.interval": 1}
    work_directory = tmp_path / "interrupted"
    process = start_training(config, work_directory, rank_count, options)
    wait_until(lambda: any(work_directory.glob("*/vis_data/scalars.json")), process)
    os.killpg(process.pid, signal.SIGTERM)
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 143 and "Traceback" not in errors
    saved_iteration = get_latest_iteration(work_directory)
    assert 0 < saved_iteration < max_iters
    assert f"SIGTERM after iteration {saved_iteration}." in output
    check_resumption(config, work_directory, rank_count, options, kill_count, expected)


def test_a_run_locks_its_directory_and_exits_when_a_rank_is_killed(tmp_path, training_artifacts):
    process = start_training(training_artifacts.config, tmp_path, 2, LONG_RUN_OPTIONS)
    wait_until(lambda: get_latest_iteration(tmp_path), process)
    with pytest.raises(InputError, match=f"{tmp_path} is locked by another training run"):
        apis.train(training_artifacts.config, tmp_path)
    assert "max_iters=1000000" in (tmp_path / training_artifacts.config.name).read_text()
    os.kill(list_child_pids(process.pid)[1], signal.SIGKILL)
    assert (
        "Rank 1 died of SIGKILL" in process.communicate(timeout=60)[1] and process.returncode == 1
    )
    assert "optimizer" in read_checkpoint(tmp_path / f"iter_{get_latest_iteration(tmp_path)}.pth")


def run_with_file_size_limit(kilobytes, *arguments):
    """A limit on the size of files fails a write as a full disk does."""
    script = f'ulimit -f {kilobytes}; exec "$@"'
    return run_command(
        "bash", "-c", script, "-", sys.executable, "-m", "mmseg_diff", *arguments, cwd=REPO
    )


def test_a_full_disk_is_reported_and_keeps_the_last_checkpoint(tmp_path, training_artifacts):
    checkpoint_path = Path(shutil.copy(training_artifacts.model.parent / "iter_60.pth", tmp_path))
    options = format_options(LONG_RUN_OPTIONS | {"default_hooks.checkpoint.max_keep_ckpts": 1})
    limit_kilobytes = checkpoint_path.stat().st_size // 2048
    result = run_with_file_size_limit(
        limit_kilobytes,
        "train",
        training_artifacts.config,
        "--work-dir",
        tmp_path,
        "--resume",
        *options,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"{tmp_path / 'iter_62.pth'} could not be written (File too large)" in result.stderr
    assert list(tmp_path.rglob("*.pth")) == [checkpoint_path]


def test_a_full_disk_leaves_no_partial_map(tmp_path, training_artifacts):
    image, output_path = (
        next(training_artifacts.data.glob("val/images/*.tif")),
        tmp_path / "map.tif",
    )
    result = run_with_file_size_limit(
        1, "predict", training_artifacts.model, image, "--out", output_path
    )
    assert result.returncode == 1 and f"{output_path} could not be written" in result.stderr
    assert not any(tmp_path.iterdir())


class IterationCallbackHook(Hook):
    priority = "HIGH"

    def __init__(self, iteration, callback):
        self.iteration, self.action = iteration, callback

    def after_train_iter(self, runner, **unused):
        if runner.iter + 1 == self.iteration:
            self.action(runner)


def train_with_hook(hook, config, work_directory, options=()):
    from mmseg_diff.engine import SceneRunner
    from mmseg_diff.engine.configuration import load_config

    cfg = load_config(
        config, {"train_cfg.max_iters": 200, "work_dir": str(work_directory), **dict(options)}
    )
    cfg.merge_from_dict({"default_hooks.checkpoint.interval": 2})
    runner = SceneRunner.from_cfg(cfg)
    runner.register_hook(hook)
    runner.train()


def test_the_error_names_a_file_truncated_during_training(tmp_path, training_artifacts):
    data = shutil.copytree(training_artifacts.data, tmp_path / "data")
    image = next(data.glob("train/images/*.tif"))

    def truncate_image(runner):
        os.truncate(image, 600)
        dataset = runner.train_dataloader.dataset
        dataset.readers = ReaderPool(dataset.inputs)  # New handles have no cached blocks.
        del dataset.crops

    options = {"train_dataloader.dataset.data_root": str(data), "train_dataloader.num_workers": 0}
    with pytest.raises(InputError, match=f"{image} is (truncated|not a raster)"):
        train_with_hook(
            IterationCallbackHook(3, truncate_image), training_artifacts.config, tmp_path, options
        )
    assert get_latest_iteration(tmp_path) >= 2


def test_weights_that_are_not_finite_are_never_saved(tmp_path, training_artifacts):
    hook = IterationCallbackHook(
        4, lambda runner: next(runner.model.parameters()).data.fill_(torch.nan)
    )
    with pytest.raises(InputError, match="weights are not finite at iteration 4"):
        train_with_hook(hook, training_artifacts.config, tmp_path)
    assert get_latest_iteration(tmp_path) == 2


def test_resuming_reads_no_earlier_crop(tmp_path, training_artifacts, monkeypatch):
    from mmseg_diff.datasets.base import SceneDataset

    shutil.copy(training_artifacts.model.parent / "iter_60.pth", tmp_path)
    crop_ids, get_item = [], SceneDataset.__getitem__
    monkeypatch.setattr(
        SceneDataset,
        "__getitem__",
        lambda *arguments: crop_ids.append(arguments[1]) or get_item(*arguments),
    )
    options = {"train_cfg.max_iters": 61, "train_dataloader.num_workers": 0}
    options |= dict.fromkeys(["val_cfg", "val_dataloader", "val_evaluator"])
    apis.train(training_artifacts.config, tmp_path, resume=True, cfg_options=options)
    assert set(crop_ids) == {240, 241, 242, 243}
