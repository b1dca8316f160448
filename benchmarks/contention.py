"""Times a training step alone and beside one busy process, for several OpenMP settings.

    python benchmarks/contention.py [VARIABLE=VALUE ...]

Each setting runs in a fresh process, and all take under two minutes. Run nothing else beside it.
The exit status is 1 if the commands' setting is over 2.2 times slower beside the busy process.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from mmseg_diff import process

MAX_SLOWDOWN = 2.2
#: "runtime" leaves OpenMP's defaults, and "commands" applies process.tune_threads.
DEFAULT_SETTINGS = (
    *("runtime", "commands"),
    *("OMP_WAIT_POLICY=PASSIVE", "GOMP_SPINCOUNT=3000", "GOMP_SPINCOUNT=10000"),
)


def time_step(run_step, duration):
    """Return the mean seconds of the steps that start within ``duration`` seconds."""
    start_time, step_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < duration:
        run_step()
        step_count += 1
    return (time.perf_counter() - start_time) / step_count


def measure_setting(setting, duration):
    """Return the seconds of a PKDiff-Fast step at batch 4, alone and beside a busy process."""
    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"):
        os.environ.pop(name, None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if setting == "commands":
        process.tune_threads()
    elif setting != "runtime":
        os.environ.update([setting.split("=", 1)])
    with process.freeze_new_objects():
        import measurements  # OpenMP reads its variables when torch loads.
        import torch
        from mmengine.optim import build_optim_wrapper
        from mmengine.structures import PixelData
        from mmseg.structures import SegDataSample

    model = measurements.build_model("pkdiff-fast").train()
    config = measurements.load_model_config("pkdiff-fast")
    labels = [PixelData(data=label) for label in torch.randint(6, (4, 1, 256, 256))]
    data = dict(
        inputs=measurements.make_random_tiles(len(labels)),
        data_samples=[SegDataSample(gt_sem_seg=label) for label in labels],
    )
    run_step = partial(model.train_step, data, build_optim_wrapper(model, config.optim_wrapper))
    run_step()
    alone_seconds = time_step(run_step, duration)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            return alone_seconds, time_step(run_step, duration)
        finally:
            busy_process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*", default=DEFAULT_SETTINGS, metavar="SETTING")
    parser.add_argument("--duration", type=float, default=5, help="seconds for each timing")
    options = parser.parse_args()
    print(f"{'setting':26}{'alone, s':>10}{'loaded, s':>11}{'ratio':>7}")
    is_target_missed = False
    for setting in options.settings:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            alone, loaded = pool.submit(measure_setting, setting, options.duration).result()
        print(f"{setting:26}{alone:10.3f}{loaded:11.3f}{loaded / alone:7.2f}", flush=True)
        is_target_missed |= setting == "commands" and loaded / alone > MAX_SLOWDOWN
    sys.exit(int(is_target_missed))


if __name__ == "__main__":
    main()
