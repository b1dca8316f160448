"""Fine-tuning without catastrophic forgetting of the start model's survey."""

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS
from torch import Tensor, nn

from mmseg_diff.errors import ConfigError

_CHECKPOINT_KEY = "start_weights"
_BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.SyncBatchNorm


@HOOKS.register_module()
class FineTuneHook(Hook):
    """Freezes the batch-norm statistics, and decays the weights towards the start model's.

    This is L2-SP (Li et al. 2018), decoupled from the optimiser as in AdamW. It bounds the drift
    of a run of any length to that of about ``1 / decay`` steps.

    Args:
        decay: The fraction of the drift that is undone after a step at the peak learning rate.
    """

    priority = "HIGH"  # Before the schedule steps, and before a checkpoint is saved.

    def __init__(self, decay: float = 0.05) -> None:
        if not 0 <= decay <= 1:
            raise ConfigError("FineTuneHook", f"has decay={decay}. Use 0 to 1.")
        self.decay = decay
        self._start_weights: list[Tensor] = []

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if runner.cfg.get("resume"):
            self._start_weights = checkpoint.get(_CHECKPOINT_KEY, [])

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if "optimizer" in checkpoint:
            checkpoint[_CHECKPOINT_KEY] = [weight.cpu() for weight in self._start_weights]

    def before_train(self, runner: Runner) -> None:
        self._weights = [weight.detach() for weight in runner.model.parameters()]
        self._start_weights = [
            torch.empty_like(weight).copy_(start)
            for weight, start in zip(
                self._weights, self._start_weights or self._weights, strict=True
            )
        ]
        self._norms = [part for part in runner.model.modules() if isinstance(part, _BATCH_NORMS)]

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        for norm in self._norms:
            norm.eval()

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        group = runner.optim_wrapper.optimizer.param_groups[0]
        schedule_factor = group["lr"] / (group.get("initial_lr", group["lr"]) or 1)
        for weight, start in zip(self._weights, self._start_weights, strict=True):
            weight.lerp_(start, self.decay * schedule_factor)
