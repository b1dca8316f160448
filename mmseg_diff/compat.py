"""Every call to a private API of mmengine or of torch."""

import sys
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from typing import Any, Literal, override

import torch
from mmengine.hooks import CheckpointHook
from mmengine.optim import OptimWrapper
from mmengine.optim.scheduler import _ParamScheduler
from mmengine.runner import BaseLoop, Runner
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import worker

from mmseg_diff.errors import InputError

#: The keys of a scheduler's ``state_dict`` that hold its position.
SCHEDULER_STEP_KEYS = ("last_step", "_global_step")


class ClosedFormLR(_ParamScheduler):
    """A schedule whose learning rates are a function of the step, and not of the previous rates."""

    def compute_rates(self, step: int, step_count: int) -> list[float]:
        raise NotImplementedError

    @override
    def _get_value(self) -> list[float]:
        return self.compute_rates(self._global_step - self.begin, self.end - self.begin)


def set_compiler_stance(stance: Literal["default", "force_eager"]) -> AbstractContextManager:
    """``torch.compiler.set_stance``, without importing the compiler if nothing is compiled."""
    return torch.compiler.set_stance(stance) if "torch._dynamo" in sys.modules else nullcontext()


def accumulates_gradients(optim_wrapper: OptimWrapper) -> bool:
    return optim_wrapper._accumulative_counts > 1


def is_train_loop_built(runner: Runner) -> bool:
    """Return whether ``runner`` is training. Reading ``runner.train_loop`` would build the loop."""
    return isinstance(runner._train_loop, BaseLoop)


def save_iteration_checkpoint(hook: CheckpointHook, runner: Runner, iteration: int) -> None:
    """Save as the hook does at its interval, which also deletes the surplus checkpoints."""
    hook._save_checkpoint_with_step(runner, iteration, {"epoch": runner.epoch, "iter": iteration})


def restart_data_loader(loop: Any, iteration: int) -> None:
    """Replace the workers, which hold an earlier copy of the data set, from batch ``iteration``."""
    loader = loop.dataloader
    loader._iterator = None
    if hasattr(loader.sampler, "skip"):
        loader.sampler.skip(iteration * loader.batch_size)
    # At iteration 0 the loop may still skip the batches of a resumed run, by the iterator's class.
    iterator_type = iter if iteration else type(loop.dataloader_iterator)
    loop.dataloader_iterator = iterator_type(loader)


def skip_consumed_batches(loop: Any) -> None:
    """Upstream mmengine loads every consumed batch again on resuming. Give it None for each."""
    batches, loader = getattr(loop, "dataloader_iterator", None), loop.dataloader
    if batches and not hasattr(batches, "skip_iter") and hasattr(loader.sampler, "skip"):
        loader.sampler.skip(loop.iter * loader.batch_size)
        loop.dataloader_iterator = chain(repeat(None, loop.iter), loader)


class _InputErrorWrapper(ExceptionWrapper):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.error = error if isinstance(error := sys.exception(), InputError) else None

    @override
    def reraise(self) -> None:
        if self.error is None:
            return super().reraise()
        self.error.add_note(self.exc_msg)
        raise self.error


def forward_input_errors() -> None:
    """Make this data worker send an ``InputError`` whole. torch rebuilds errors from their text."""
    vars(worker)["ExceptionWrapper"] = _InputErrorWrapper
