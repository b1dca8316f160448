"""A model's cost: parameters, operations, speed and memory."""

import platform
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.scene import SceneSegmentor

TILE_SIZE = 256


@dataclass(frozen=True)
class ModelCost:
    """For a 256 px tile. A multiply-add is two operations. Memory is weights and tensors."""

    parameters: int
    flops: int
    tiles_per_second: float
    peak_bytes: int


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the peak bytes of newly allocated tensors, independently of the device."""

    def __init__(self) -> None:
        super().__init__()
        self._bytes_by_storage: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        input_storage_ids = {
            id(leaf.untyped_storage())
            for leaf in tree_leaves(args)
            if isinstance(leaf, torch.Tensor)
        }
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, torch.Tensor)
                and id(storage := tensor.untyped_storage()) not in input_storage_ids
            ):
                self._bytes_by_storage[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._bytes_by_storage.pop, id(storage), None)
        self.peak = max(self.peak, sum(self._bytes_by_storage.values()))
        return result


def measure_call_rate(function: Callable[[], object], seconds: float = 3.0) -> float:
    """Return calls per second, from the median duration over ``seconds`` after one warm-up call."""
    durations: list[float] = []
    while len(durations) < 2 or sum(durations[1:]) < seconds:
        start = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return 1 / median(durations[1:])


def count_flops(model: SceneSegmentor) -> int:
    tile = torch.zeros(1, model.bands.channels, TILE_SIZE, TILE_SIZE, device=model.device)
    # The counter does not support the CPU's fused attention.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(tile)
    return counter.get_total_flops()


def measure_cost(model: SceneSegmentor, seconds: float = 3.0) -> ModelCost:
    """Measure ``model`` uncompiled, with bf16 and channels-last where they are faster."""
    model.test_cfg = replace(model.test_cfg, crop_size=TILE_SIZE, stride=None)
    predictor = WindowPredictor(model)
    batch_size = predictor.get_batch_size((TILE_SIZE, TILE_SIZE))
    tiles = torch.rand(batch_size, model.bands.channels, TILE_SIZE, TILE_SIZE, device=model.device)
    rate = len(tiles) * measure_call_rate(lambda: predictor(tiles), seconds)
    with PeakMemoryTracker() as memory:
        predictor(tiles[:1])
    weights = list(model.parameters())
    peak_bytes = sum(weight.nbytes for weight in weights) + memory.peak
    return ModelCost(
        sum(weight.numel() for weight in weights), count_flops(model), rate, peak_bytes
    )


def describe_hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    thread_count, processor = torch.get_num_threads(), next(names, platform.machine())
    return f"{thread_count} thread{'s' if thread_count > 1 else ''} of {processor}"
