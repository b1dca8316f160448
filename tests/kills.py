"""Kills a training run at random times, and compares its weights with an uninterrupted run's.

    python tests/kills.py KILLS RANKS

A checkpoint is written at every iteration, so that many kills interrupt a write.
"""

import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
from helpers import (
    REPO,
    assert_same_weights,
    format_options,
    read_weights,
    start_command,
    write_small_town,
)


def get_latest_iteration(work_directory):
    return max((int(path.stem[5:]) for path in work_directory.glob("iter_*.pth")), default=0)


def start_training(config, work_directory, rank_count, options):
    script = [REPO / "tools/dist_train.sh", config, rank_count]
    script = script if rank_count > 1 else [sys.executable, REPO / "tools/train.py", config]
    return start_command(
        *script, "--work-dir", work_directory, "--resume", *format_options(options)
    )


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)


def train_to_completion(config, work_directory, rank_count, options):
    process = start_training(config, work_directory, rank_count, options)
    output = process.communicate(timeout=600)
    assert process.returncode == 0, output
    return read_weights(work_directory / "model.pth")


def kill_after_checkpoint(config, work_directory, rank_count, options, delay):
    """Resume, and send SIGKILL ``delay`` seconds after a new checkpoint is saved."""
    saved_iteration = get_latest_iteration(work_directory)
    options = options | {"default_hooks.checkpoint.interval": 1}
    process = start_training(config, work_directory, rank_count, options)
    wait_until(lambda: get_latest_iteration(work_directory) > saved_iteration, process)
    time.sleep(delay)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate(timeout=60)  # It returns once no rank holds the pipes.


def check_resumption(config, work_directory, rank_count, options, kill_count, expected_weights):
    """Kill and resume a run. Return the number of kills that interrupted a checkpoint write."""
    generator, interrupted_write_count = random.Random(0), 0
    for _ in range(kill_count):
        delay = generator.uniform(0, 0.3)
        kill_after_checkpoint(config, work_directory, rank_count, options, delay)
        interrupted_write_count += any(work_directory.glob(".partial-*"))
    actual_weights = train_to_completion(config, work_directory, rank_count, options)
    device = "cuda" if torch.cuda.device_count() >= rank_count else "cpu"
    assert_same_weights(actual_weights, expected_weights, device)
    assert not any(work_directory.glob(".partial-*")) and not any(work_directory.glob("before_*"))
    return interrupted_write_count


if __name__ == "__main__":
    kill_count, rank_count = map(int, sys.argv[1:])
    options = {"train_cfg.max_iters": 8 * kill_count + 10, "model.backbone.drop_path_rate": 0.2}
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        config = write_small_town(root)
        expected = train_to_completion(config, root / "uninterrupted", rank_count, options)
        write_count = check_resumption(
            config, root / "killed", rank_count, options, kill_count, expected
        )
    print(f"The same weights after {kill_count} kills, {write_count} of them during a write.")
