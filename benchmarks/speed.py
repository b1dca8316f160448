"""Times the models, training, mapping and every interface, and prints each figure by its target.

    python benchmarks/speed.py [PART ...]

Each measurement runs in a fresh process, with random weights and synthetic pixels. Run nothing
else beside it. The exit status is 1 if a target is missed.
"""

import argparse
import io
import multiprocessing
import operator
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path

import torch
from features import prepare_jobs, time_click, time_training
from interfaces import INTERFACES, time_command
from measurements import (
    HAS_GPU,
    measure_crop_rate,
    measure_inference_rate,
    measure_lulc_durations,
    measure_mapping_cost,
    measure_pkd_cost,
    measure_runner_efficiency,
    measure_training_rate,
)
from scenes import write_project

from mmseg_diff.comparison.cost import describe_hardware
from mmseg_diff.zoo import BASELINES

UNTUNED, BATCH_SIZE_ONE = {"tuned": False}, {"test_cfg.batch_size": 1}
INPUT_OPTIONS = {
    "300 px": dict(shape=(300, 300)),
    "4K frame": dict(shape=(2160, 3840), dsm=False),
    "13 bands": dict(shape=(1500, 1500), bands=13, dsm=False),
    "20 classes": dict(shape=(1500, 1500), classes=20),
    "striped": dict(shape=(600, 8000), tiled=False, compress="deflate"),
}


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call_silently, function, *arguments).result()


def call_silently(function, *arguments):
    multiprocessing.set_start_method(None, force=True)  # As in a user's process.
    warnings.filterwarnings("ignore", ".*avg_non_ignore")  # Of mmseg's own models.
    with redirect_stdout(io.StringIO()):
        return function(*arguments)


@contextmanager
def create_temporary_project(shape, **options):
    with tempfile.TemporaryDirectory() as directory:
        write_project(directory, shape, **options)
        yield Path(directory)


def get_cpu_target(target):
    """Return ``target``, which is for two CPU cores, or None on a GPU. See ``gpu.py``."""
    return None if HAS_GPU else target


def format_verdict(value, target):
    operator_name, threshold = target
    is_met = {">=": operator.ge, "<=": operator.le}[operator_name](value, threshold)
    return f"{operator_name} {threshold:g} {'met' if is_met else 'MISSED'}"


def inference():
    fast_rate = run_in_subprocess(measure_inference_rate, "pkdiff-fast")
    yield "PKDiff-Fast (tiles/s)", fast_rate, None
    yield ("  plain fp32", run_in_subprocess(measure_inference_rate, "pkdiff-fast", UNTUNED), None)
    yield (
        "  at batch 1",
        run_in_subprocess(measure_inference_rate, "pkdiff-fast", BATCH_SIZE_ONE),
        None,
    )
    for name, options, ratio in (("plain fp32", UNTUNED, 3), ("tuned", {}, 1.5)):
        variants = ({"test_cfg.batch_size": size} | options for size in (4, 32 if HAS_GPU else 16))
        baseline_rate = max(
            run_in_subprocess(measure_inference_rate, "unetformer", variant) for variant in variants
        )
        yield f"UNetFormer, {name}, at the better of two batch sizes", baseline_rate, None
        yield "  PKDiff-Fast over it", fast_rate / baseline_rate, get_cpu_target((">=", ratio))


def compiled():
    rate = run_in_subprocess(measure_inference_rate, "pkdiff-fast", {"compile": True}, True)
    yield "PKDiff-Fast, compiled (tiles/s)", rate, None


def models():
    for name in ("pkdiff-fast-small", "pkdiff-fast-large", *BASELINES):
        options = {"test_cfg.batch_size": 32 if HAS_GPU else 4}
        yield (
            f"{name} (tiles/s)",
            run_in_subprocess(measure_inference_rate, name, options, False, 2),
            None,
        )


def training():
    for name, options in (("plain fp32", UNTUNED), ("default", {})):
        rate = run_in_subprocess(measure_training_rate, "pkdiff-fast", options)
        yield f"PKDiff-Fast training step, {name} (tiles/s)", rate, None
    with create_temporary_project((512, 512)) as root:
        yield (
            "  the runner's rate over it (%)",
            100 * run_in_subprocess(measure_runner_efficiency, root),
            (">=", 85),
        )


def crops():
    with create_temporary_project((6000, 6000)) as root:
        yield (
            "Crops of a 6000 px scene (per s)",
            run_in_subprocess(measure_crop_rate, root, False),
            (">=", 1000),
        )
        yield ("  as augmented mosaics", run_in_subprocess(measure_crop_rate, root, True), None)


def papers():
    def measure_rate(name, steps, options, is_long_job=False):
        options = options | {"decode_head.num_steps": steps} | ({} if HAS_GPU else BATCH_SIZE_ONE)
        return run_in_subprocess(measure_inference_rate, name, options, is_long_job, 0)

    untuned_rate, tuned_rate, compiled_rate = (
        measure_rate("pkdiff", 25, UNTUNED),
        measure_rate("pkdiff", 25, {}),
        measure_rate("pkdiff", 25, {"compile": True}, True),
    )
    yield "PKDiff, 25 steps x 3 scales, plain fp32 (tiles/s)", untuned_rate, None
    yield "  tuned", tuned_rate, None
    yield "  tuned and compiled", compiled_rate, None
    yield (
        "  the better over plain",
        max(tuned_rate, compiled_rate) / untuned_rate,
        get_cpu_target((">=", 2.5)),
    )
    rndiff_rate, pmsdiff_rate = measure_rate("rndiff", 3, {}), measure_rate("pmsdiff", 3, {})
    yield "RNDiff, 3 steps x 3 scales (tiles/s)", rndiff_rate, None
    yield "  P-MSDiff's time over it", rndiff_rate / pmsdiff_rate, ("<=", 1.4)
    total_seconds, acm_seconds = run_in_subprocess(measure_lulc_durations)
    yield "LULC-SegNet (tiles/s)", 1 / total_seconds, None
    yield "  K-means and ACM (% of its time)", 100 * acm_seconds / total_seconds, ("<=", 25)


def pkd():
    steps, batch_size = (25, 8) if HAS_GPU else (1, 2)
    rate = run_in_subprocess(
        measure_training_rate, "pkdiff", {"decode_head.num_steps": steps}, batch_size
    )
    yield f"PKDiff training, {steps} x 3 stages (tiles/s)", rate, None
    pkd_seconds = steps * sum(
        run_in_subprocess(measure_pkd_cost, batch_size, side)[0] for side in (64, 128, 256)
    )
    yield "  PKD (% of its time)", 100 * pkd_seconds * rate / batch_size, get_cpu_target(("<=", 5))
    duration = run_in_subprocess(measure_pkd_cost, 32, 256)[0]
    yield "PKD on 2.1 M pixels, forward and backward (ms)", 1000 * duration, None


def mapping(shapes=((6000, 6000),)):
    for height, width in shapes:
        with create_temporary_project((height, width), labels=False) as root:
            total_seconds, model_seconds, peak_bytes = run_in_subprocess(measure_mapping_cost, root)
        limit = get_cpu_target(("<=", 10)) if width == 6000 else None
        yield f"Mapping {width} x {height} px with a DSM (s)", total_seconds, limit
        yield (
            "  over the model's own time",
            total_seconds / model_seconds,
            get_cpu_target(("<=", 1.25)),
        )
        yield "  peak memory (GB)", peak_bytes / 1e9, ("<=", 2.5)


def huge():
    yield from mapping([(20_000, 20_000), (600, 100_000)])


def startup():
    duration = min(time_command("-m", "mmseg_diff", "--help") for _ in range(5))
    yield "mmseg-diff --help (s)", duration, ("<=", 0.3)


def breadth():
    for name, options in INPUT_OPTIONS.items():
        with create_temporary_project(**options) as root:
            for interface, measure in INTERFACES.items():
                yield f"{name}, {interface} (s)", run_in_subprocess(measure, root), None


def tiles():
    with create_temporary_project((64, 64), dsm=False, copies=10_000) as root:
        for interface in ("apis.predict", "apis.test"):
            yield (
                f"10,000 tiles, {interface} (s)",
                run_in_subprocess(INTERFACES[interface], root),
                None,
            )


def features():
    for shape in ((450, 520), (3100, 4300)):
        size = f"{shape[1]} x {shape[0]} px"
        with create_temporary_project(shape) as root:
            for name, (images, options) in prepare_jobs(root).items():
                for interface in ("apis.predict", "predict"):
                    measure = partial(INTERFACES[interface], **options)
                    seconds = run_in_subprocess(measure, root, images)
                    yield f"{size}, {name}, {interface} (s)", seconds, None
            yield f"{size}, a MapSession's click (s)", run_in_subprocess(time_click, root), None
            for name, has_teacher in (("alone", False), ("with a teacher", True)):
                yield f"{size}, training {name} (s)", time_training(root, has_teacher), None


def main():
    parts = (inference, compiled, models, training, crops, papers, pkd, mapping, huge, startup)
    parts = {part.__name__: part for part in (*parts, breadth, tiles, features)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    selected_names = parser.parse_args().parts or list(parts)
    if unknown := set(selected_names) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    print(f"{describe_hardware()}, torch {torch.__version__}")
    any_missed = False
    for name in selected_names:
        for title, value, target in parts[name]():
            verdict = format_verdict(value, target) if target else ""
            any_missed |= verdict.endswith("MISSED")
            print(f"{title:60}{value:10.3f}  {verdict}", flush=True)
    return int(any_missed)


if __name__ == "__main__":
    sys.exit(main())
