"""Runs the tests of every CUDA path and the GPU benchmarks, and writes one report.

    python benchmarks/gpu.py [--out REPORT.md] [--skip-tests]

The tests run while all benchmarks compile, each in its own process. The benchmarks are then timed
one at a time on an idle machine. Whatever fails or exceeds its deadline is reported, and the rest
continues. The exit status is 1 for a failure, and not for a missed target: those are an H100's.
"""

import argparse
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import measurements
import torch
from speed import BATCH_SIZE_ONE, call_silently, create_temporary_project, format_verdict

from mmseg_diff.engine.hardware import check_gpus, count_rank_cores
from mmseg_diff.errors import InputError

REPOSITORY = Path(__file__).parents[1]
TEST_PATHS = ["tests/engine", "tests/models", "tests/apis/test_mapping.py"]
# Seconds from the start.
PREPARATION_DEADLINE, FINAL_DEADLINE = 420, 570
COMPILED = {"compile": True}
PAPER_STEPS = {"decode_head.num_steps": 25}


def measure_inference(name, options):
    return [measurements.measure_inference_rate(name, options, "compile" in options, 1)]


def measure_training(name, options, batch_size):
    return [measurements.measure_training_rate(name, options, batch_size)]


def measure_runner():
    with create_temporary_project((512, 512)) as root:
        return [100 * measurements.measure_runner_efficiency(root)]


def measure_pkd():
    seconds, byte_count = measurements.measure_pkd_cost(32, 256)
    return [1000 * seconds, byte_count / 1e9]


def measure_mapping():
    with create_temporary_project((6000, 6000), labels=False) as root:
        return [measurements.measure_mapping_cost(root)[0]]


# Each entry is a function with its arguments, and a title and a target for each of its results.
BENCHMARKS = [
    ((measure_inference, "pkdiff-fast", {}), {"PKDiff-Fast, uncompiled (tiles/s)": None}),
    ((measure_inference, "pkdiff-fast", COMPILED), {"PKDiff-Fast (tiles/s)": (">=", 20_000)}),
    (
        (measure_inference, "pkdiff-fast", COMPILED | BATCH_SIZE_ONE),
        {"PKDiff-Fast at batch 1 (tiles/s)": (">=", 1000)},
    ),
    ((measure_inference, "unetformer", COMPILED), {"UNetFormer (tiles/s)": None}),
    (
        (measure_inference, "pkdiff", COMPILED | PAPER_STEPS),
        {"PKDiff, 25 steps x 3 scales (tiles/s)": (">=", 60)},
    ),
    (
        (measure_training, "pkdiff", COMPILED | PAPER_STEPS, 8),
        {"PKDiff training at batch 8, 25 steps x 3 scales (tiles/s)": (">=", 10)},
    ),
    (
        (measure_training, "pkdiff-fast", {"compile": False}, 32),
        {"PKDiff-Fast training at batch 32, uncompiled (tiles/s)": None},
    ),
    ((measure_runner,), {"The runner's share of the bare training step's rate (%)": (">=", 85)}),
    (
        (measure_pkd,),
        {
            "PKD on 2.1 M pixels, forward and backward (ms)": ("<=", 2),
            "PKD on 2.1 M pixels, peak memory (GB)": ("<=", 0.5),
        },
    ),
    ((measure_mapping,), {"Mapping 6000 x 6000 px with a DSM (s)": ("<=", 3)}),
]


def serve_benchmark(connection, function, *arguments):
    """Send None after the warm-up, wait for a reply, and send the results or a traceback."""

    def wait_for_reply():
        measurements.wait_for_idle_machine = lambda: None
        torch.cuda.synchronize()
        connection.send(None)
        connection.recv()

    os.setpgrp()  # So that its compiler and data workers can be stopped with it.
    measurements.wait_for_idle_machine = wait_for_reply
    try:
        connection.send(call_silently(function, *arguments))
    except Exception:
        connection.send(traceback.format_exc())


def receive_message(connection, deadline):
    try:
        if connection.poll(max(deadline - time.monotonic(), 0)):
            return connection.recv()
    except (EOFError, OSError):
        return "Its process died."
    return "It exceeded its deadline."


def start_benchmark(call):
    context = multiprocessing.get_context("spawn")
    connection, child_connection = context.Pipe()
    process = context.Process(target=serve_benchmark, args=(child_connection, *call))
    process.start()
    child_connection.close()
    return process, connection


def kill_process_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_tests(log_path, deadline):
    """Return whether the tests passed, and pytest's summary lines."""
    command = [sys.executable, "-m", "pytest", *TEST_PATHS, "--quiet", "--tb=short", "-rfE"]
    command += ["--numprocesses", str(min(count_rank_cores() // 2 + 1, 9)), "--dist", "worksteal"]
    with log_path.open("w") as log:
        streams = dict(stdout=log, stderr=subprocess.STDOUT)
        process = subprocess.Popen(command, cwd=REPOSITORY, process_group=0, **streams)
        try:
            process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then prints the results so far.
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        finally:
            kill_process_group(process)
    *lines, totals = ["", *log_path.read_text().splitlines()]
    failure_lines = [line[:200] for line in lines if line.startswith(("FAILED", "ERROR", "!!!"))]
    return process.returncode == 0, [totals, *failure_lines]


def time_benchmarks(jobs, start_time):
    """Yield each benchmark's list of results, or the text of its failure."""
    failures = []
    for process, connection in jobs:
        failures.append(receive_message(connection, start_time + PREPARATION_DEADLINE))
        if failures[-1] is not None:
            kill_process_group(process)
    for (process, connection), failure in zip(jobs, failures, strict=True):
        if failure is None:
            with suppress(OSError):  # receive_message reports a process that has died.
                connection.send(None)
        yield failure or receive_message(connection, start_time + FINAL_DEADLINE)
        kill_process_group(process)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("work_dirs/gpu-report.md"))
    parser.add_argument("--skip-tests", action="store_true", help="run only the benchmarks")
    options = parser.parse_args()
    try:
        check_gpus()
    except InputError as error:
        sys.exit(str(error))
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU. Without one, run: make test")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    log_path, start_time = options.out.with_suffix(".log"), time.monotonic()
    log_path.write_text("")
    jobs = [start_benchmark(call) for call, _ in BENCHMARKS]
    try:
        passed, summary = True, ["They were skipped."]
        if not options.skip_tests:
            passed, summary = run_tests(log_path, start_time + PREPARATION_DEADLINE)
        results = list(time_benchmarks(jobs, start_time))
    finally:
        for process, _ in jobs:
            kill_process_group(process)

    lines = [f"# {torch.cuda.device_count()} x {torch.cuda.get_device_name()}", ""]
    lines += [f"This took {time.monotonic() - start_time:.0f} s with torch {torch.__version__}."]
    lines += [f"The details are in {log_path}.", "", "## Tests", ""]
    lines += [*(f"- {line}" for line in summary), "", "## Benchmarks", ""]
    lines += ["| | Measured | Target |", "|---|--:|---|"]
    for (_, targets), result in zip(BENCHMARKS, results, strict=True):
        if isinstance(result, str):
            passed, title = False, next(iter(targets))
            lines.append(f"| {title} | FAILED | {result.strip().splitlines()[-1][:200]} |")
            with log_path.open("a") as log:
                log.write(f"\n{title}\n{result}\n")
            continue
        for (title, target), value in zip(targets.items(), result, strict=True):
            lines.append(
                f"| {title} | {value:,.2f} | {format_verdict(value, target) if target else ''} |"
            )
    options.out.write_text("\n".join(lines) + "\n")
    print(options.out.read_text())
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
