"""Schedules that follow ``max_iters``, and an optimiser without a group for each tensor."""

import math
from typing import Any, override

import torch
from mmengine.optim import DefaultOptimWrapperConstructor
from mmseg.registry import OPTIM_WRAPPER_CONSTRUCTORS, PARAM_SCHEDULERS
from torch import nn
from torch.optim import SGD

from mmseg_diff.compat import SCHEDULER_STEP_KEYS, ClosedFormLR


@PARAM_SCHEDULERS.register_module()
class WarmupCosineLR(ClosedFormLR):
    """A linear warm-up, then cosine decays to zero. The runner sets ``end`` to ``max_iters``.

    Args:
        warmup: The fraction of the iterations that the warm-up takes.
        cycles: The number of cosine decays after the warm-up, with a restart between them.
    """

    def __init__(self, optimizer: Any, warmup: float = 0.05, cycles: int = 1, **options: Any):
        self.warmup, self.cycles = warmup, cycles
        super().__init__(optimizer, "lr", **options)

    def state_dict(self) -> dict[str, Any]:
        """Omit ``end``, so that a run can resume with a larger ``max_iters``."""
        return {key: value for key, value in super().state_dict().items() if key != "end"}

    @override
    def compute_rates(self, step: int, step_count: int) -> list[float]:
        warmup_steps = int(self.warmup * step_count)
        if step < warmup_steps:
            factor = (step + 1) / warmup_steps
        else:
            phase = (step - warmup_steps) * self.cycles / (step_count - warmup_steps) % 1
            factor = (1 + math.cos(math.pi * phase)) / 2
        return [base_rate * factor for base_rate in self.base_values]


@PARAM_SCHEDULERS.register_module()
class StretchedLR(ClosedFormLR):
    """A schedule written for ``reference_iters`` iterations, stretched to ``max_iters``.

    At each fraction of the run, the learning rates are those of the reference schedule at the same
    fraction. mmengine's schedulers are recursive, so they are stepped on a placeholder optimiser.

    Args:
        schedulers: The reference schedule, as a ``param_scheduler`` list with ``by_epoch=False``.
    """

    def __init__(
        self, optimizer: Any, schedulers: list[dict[str, Any]], reference_iters: int, **options: Any
    ) -> None:
        rates = {group.get("initial_lr", group["lr"]) for group in optimizer.param_groups}
        self._groups: dict[float, dict[str, Any]] = {
            rate: {"params": [torch.zeros(())], "lr": rate} for rate in rates
        }
        placeholder = SGD(list(self._groups.values()))
        self._schedulers = [
            PARAM_SCHEDULERS.build({"end": reference_iters, **config, "optimizer": placeholder})
            for config in schedulers
        ]
        placeholder.step()  # mmengine warns if a scheduler steps before its optimiser.
        self._reference_iters, self._reference_step = reference_iters, 0
        super().__init__(optimizer, "lr", **options)

    def state_dict(self) -> dict[str, Any]:
        """Return only the step counts. A resumed run replays the reference schedule."""
        return {key: getattr(self, key) for key in SCHEDULER_STEP_KEYS}

    @override
    def compute_rates(self, step: int, step_count: int) -> list[float]:
        target_step = step * self._reference_iters // step_count
        while self._reference_step < target_step:
            self._reference_step += 1
            for scheduler in self._schedulers:
                scheduler.step()
        return [self._groups[rate]["lr"] for rate in self.base_values]


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class GroupedConstructor(DefaultOptimWrapperConstructor):
    """Merges parameter groups with equal settings, so that a fused optimiser needs few calls."""

    def add_params(
        self, params: list[dict], module: nn.Module, prefix: str = "", **options: Any
    ) -> None:
        super().add_params(params, module, prefix, **options)
        if prefix:
            return
        merged_groups: dict[str, dict] = {}
        for group in params:
            settings = {key: value for key, value in group.items() if key != "params"}
            merged_group = merged_groups.setdefault(
                repr(sorted(settings.items())), {**settings, "params": []}
            )
            merged_group["params"] += group["params"]
        params[:] = merged_groups.values()
