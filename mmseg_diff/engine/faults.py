"""Handling of signals, of divergence and of the launcher's exit during training."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmengine.dist import all_reduce, barrier, is_distributed
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner
from torch import Tensor

from mmseg_diff.compat import forward_input_errors, save_iteration_checkpoint
from mmseg_diff.errors import DivergenceError

# A gradient scaler skips a float16 step that overflows, so only a series of them is divergence.
_MAX_SKIPPED_ITERATIONS = 25
_PR_SET_PDEATHSIG = 1


class FaultHook(Hook):
    """Stops all ranks at the same iteration. On SIGTERM or SIGINT it saves a checkpoint first."""

    priority = "LOW"  # After the schedule has stepped, and before a checkpoint is saved.

    def __init__(self) -> None:
        self._received_signal = 0
        self._nonfinite_count = 0

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # No other can set handlers.
                for number in (signal.SIGTERM, signal.SIGINT):
                    stack.callback(signal.signal, number, signal.signal(number, self._store_signal))
            yield

    def _store_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGINT == self._received_signal and not is_distributed():
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the iteration to end.
        self._received_signal = number

    def before_train(self, runner: Runner) -> None:
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook) and hook.max_keep_ckpts == 1:
                hook.max_keep_ckpts = 2  # mmengine deletes a checkpoint before writing the next.

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        nonfinite_ranks, terminated_ranks = self._count_rank_faults(outputs["loss"])
        self._nonfinite_count = self._nonfinite_count + 1 if nonfinite_ranks else 0
        scaler = getattr(runner.optim_wrapper, "loss_scaler", None)
        if self._nonfinite_count > (
            _MAX_SKIPPED_ITERATIONS if scaler and scaler.is_enabled() else 0
        ):
            raise DivergenceError("loss is", runner.iter + 1)
        # A checkpoint cannot hold gradients that are still accumulating.
        if terminated_ranks and runner.optim_wrapper.should_update():
            self._save_and_exit(runner, runner.iter + 1)

    def after_val_iter(self, runner: Runner, *unused: Any, **ignored: Any) -> None:
        if self._count_rank_faults(torch.zeros(()))[1]:
            self._save_and_exit(runner, runner.iter)

    def _count_rank_faults(self, loss: Tensor) -> list[int]:
        """Return the number of ranks with a non-finite loss, and the number that got a signal."""
        fault_counts = torch.tensor(
            [not loss.isfinite(), self._received_signal > 0], dtype=torch.int32
        )
        all_reduce(fault_counts)
        return fault_counts.tolist()

    def _save_and_exit(self, runner: Runner, iteration: int) -> None:
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook) and not hook.by_epoch:
                save_iteration_checkpoint(hook, runner, iteration)
        barrier()
        name = signal.Signals(self._received_signal or signal.SIGTERM).name
        runner.logger.info(
            f"Stopped by {name} after iteration {iteration}. Continue with --resume."
        )
        raise KeyboardInterrupt if name == "SIGINT" else SystemExit(128 + signal.SIGTERM)


def initialise_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Prepare a data worker, and then call the loader's own ``worker_init_fn``."""
    forward_input_errors()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C to every process.
    if sys.platform == "linux":
        # Slurm signals every process, and a terminated worker would prevent the final checkpoint.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_on_parent_sigterm, daemon=True).start()
    if worker_init_fn:
        worker_init_fn(worker_id)


def _exit_on_parent_sigterm() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)


def set_parent_death_signal() -> None:
    """Kill this rank when torchrun exits. An orphan would write into a resumed run's directory."""
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
