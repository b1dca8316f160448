"""The decision to compile a model, which depends on the hardware and the job's size alone."""

import os
import shutil
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from pathlib import Path

import torch
from mmengine.logging import print_log
from torch.utils._triton import has_triton
from torch.utils.flop_counter import FlopCounterMode

from mmseg_diff.models.losses.pkd import KernelDiscrepancy
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.scene import SceneSegmentor
from mmseg_diff.models.tuning.precision import has_fast_bf16

# The FLOPs at which the speed-up offsets 1-2 minutes of compiling. The GPU figure is an estimate.
_BREAK_EVEN_FLOPS = {"cpu": 2e14, "cuda": 2e15}
# A small network waits for kernel launches on a GPU, so a pass costs at least this many FLOPs.
_MIN_GPU_PASS_FLOPS = 1e10


def _has_toolchain(device: torch.device) -> bool:
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    has_kernel_compiler = device.type != "cuda" or has_triton()
    return (
        has_headers
        and has_kernel_compiler
        and shutil.which(os.environ.get("CXX", "g++")) is not None
    )


def should_compile(
    choice: bool | str, device: torch.device, run_once: Callable[[], object], repeat_count: float
) -> bool:
    """Resolve a ``compile`` setting. For ``"auto"``, count the FLOPs of ``run_once()``."""
    if choice != "auto":
        return bool(choice)
    if device.type == "cpu" and not has_fast_bf16("cpu"):
        return False  # Float32 convolutions dominate there, and do not gain from compiling.
    if repeat_count < 200 or not _has_toolchain(device):
        return False
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        run_once()
    flops = max(counter.get_total_flops(), _MIN_GPU_PASS_FLOPS * (device.type == "cuda"))
    return flops * repeat_count > _BREAK_EVEN_FLOPS.get(device.type, float("inf"))


def compile_for_training(model: SceneSegmentor, window_count: int) -> None:
    """Compile the parts of ``model`` if that shortens training on ``window_count`` windows."""
    if model.compile_choice == "auto" and model.device.type == "cpu":
        return  # Compiled training is slower there.
    dummy_inputs = torch.zeros(
        1, model.bands.channels, *model.window_size.tolist(), device=model.device
    )
    model.eval()
    # A backward pass costs about two forward ones.
    if should_compile(
        model.compile_choice, model.device, lambda: model(dummy_inputs), 3 * window_count
    ):
        print_log("Compiling the model, which takes a few minutes.", "current")
        parts = [model.backbone, getattr(model, "neck", None), *model.list_repeated_parts()]
        parts += [part for part in model.modules() if isinstance(part, KernelDiscrepancy)]
        for part in dict.fromkeys(filter(None, parts)):
            part.compile(dynamic=False)
    model.train()


def compile_for_shapes(
    predictor: WindowPredictor, shapes: Iterable[Sequence[int]], scene_batch_size: int = 1
) -> None:
    """Compile for the window size that covers most of these scenes, if that saves time."""
    pixel_counts: Counter[tuple[int, int]] = Counter()
    max_batch_size = 1
    for shape, scene_count in Counter(tuple(shape) for shape in shapes if min(shape)).items():
        grid = predictor.build_grid(shape)
        pixel_counts[grid.window] += scene_count * len(grid) * prod(grid.window)
        max_batch_size = max(max_batch_size, scene_batch_size if len(grid) == 1 else len(grid))
    for window, pixel_count in pixel_counts.most_common(1):
        model, window_count = predictor.model, pixel_count / prod(window)
        dummy_inputs = torch.zeros(1, model.bands.channels, *window, device=model.device)
        run_once = partial(predictor, dummy_inputs)
        if should_compile(model.compile_choice, model.device, run_once, window_count):
            print_log("Compiling the model, which takes a minute or two.", "current")
            # Every batch is now padded to this size, so it must not exceed what a call supplies.
            predictor.compile(window, min(predictor.get_batch_size(window), max_batch_size))
