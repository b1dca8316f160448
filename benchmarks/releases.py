"""Times whole commands side by side with the default model of another release.

    git archive COMMIT --prefix=earlier/ | tar -x -C /tmp
    python benchmarks/releases.py /tmp/earlier [JOB ...]

The weights are random and the pixels synthetic. Run nothing else beside it. The exit status is 1
if the default model misses a target. The targets are against release 0.2, which is commit bee8c67.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from scenes import write_split
from speed import format_verdict

#: Each job's scenes to map, its number of runs, of which the fastest counts, and its target.
JOBS = {
    "small": (dict(shape=(300, 300)), 3, 2),
    "large": (dict(shape=(6000, 6000)), 2, 2),
    "tiles": (dict(shape=(64, 64), copies=2000), 1, 3),
    "training": (None, 1, 2),
}
TRAINING_ITERATION_COUNT = 100


def time_command(checkout, directory, *arguments):
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute())}
    command, start_time = [sys.executable, "-m", "mmseg_diff", *arguments], time.perf_counter()
    subprocess.run(command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def time_training(checkout, root, name, work_directory, iteration_count):
    settings = ["model.backbone.pretrained=False", f"train_cfg.max_iters={iteration_count}"]
    arguments = f"{name}.py", "--work-dir", work_directory, "--cfg-options", *settings
    return time_command(checkout, root, "train", *arguments)


def time_job(checkout, root, name, job, run_index):
    output_directory = f"{name}-{job}{run_index}"
    if job == "training":
        return time_training(checkout, root, name, output_directory, TRAINING_ITERATION_COUNT)
    arguments = f"{name}/model.pth", f"{job}/images", "--out", output_directory
    return time_command(checkout, root, "predict", *arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="the source of the other release")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    options, any_missed, repository = parser.parse_args(), False, Path(__file__).parents[1]
    checkouts = {"other": options.checkout, "default": repository, "small-model": repository}
    with TemporaryDirectory() as root:
        for split in ("train", "val"):
            write_split(Path(root, "data", split), (512, 512))
        for name, checkout in checkouts.items():
            model = "pkdiff-fast-small" if name == "small-model" else "pkdiff-fast"
            settings = "--out", f"{name}.py", "--model", model, "--batch-size", "4"
            time_command(checkout, root, "init", "data", *settings)
            time_training(checkout, root, name, name, 1)
        for job in options.jobs or JOBS:
            scenes, run_count, target = JOBS[job]
            if scenes:
                write_split(Path(root, job), labels=False, **scenes)
            runs = [
                [time_job(checkout, root, name, job, index) for name, checkout in checkouts.items()]
                for index in range(run_count)
            ]
            other, default, small = map(min, zip(*runs, strict=True))
            verdict = format_verdict(other / default, (">=", target))
            any_missed |= verdict.endswith("MISSED")
            print(
                f"{job}: {other:.1f} s, now {default:.1f} s ({other / default:.2f} x, {verdict}), "
                f"small model {small:.1f} s ({other / small:.2f} x)",
                flush=True,
            )
    return int(any_missed)


if __name__ == "__main__":
    sys.exit(main())
