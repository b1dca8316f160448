"""Settings of the whole process. Commands tune them, and library calls leave them unchanged."""

import atexit
import ctypes
import gc
import multiprocessing
import os
import platform
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mmseg_diff.cores import count_rank_cores

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# An idle OpenMP thread spins before it sleeps: by default 300,000 times in GNU's runtime, and for
# 200 ms in LLVM's and Intel's. Under load, it takes the core from the thread that it waits for.
_OPENMP_WAIT_SETTINGS = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}


def tune_threads() -> None:
    """Set OpenMP's variables, unless the user has. The runtime reads them when torch loads."""
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "KMP_LIBRARY", *_OPENMP_WAIT_SETTINGS}:
        os.environ.update(_OPENMP_WAIT_SETTINGS)
    # Without a limit, torch's default of one thread for each physical core stands.
    if (core_count := count_rank_cores()) < (os.cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(core_count))


@contextmanager
def freeze_new_objects() -> Iterator[None]:
    """Pause garbage collection, and exempt the objects so far from all later collections.

    Importing torch and mmseg creates many objects that live until the process exits.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Otherwise nanobind reports triton's objects as leaked.


@contextmanager
def skip_teardown_on_success() -> Iterator[None]:
    """Unless the block raises, exit without destroying the modules, which takes 0.3 s or more.

    Exit handlers run in reverse order, so those that the block registers still run.
    """

    def exit_immediately() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    atexit.register(exit_immediately)
    try:
        yield
    except BaseException:
        atexit.unregister(exit_immediately)
        raise


def tune_allocator() -> None:
    """Make glibc reuse freed memory, instead of unmapping it and faulting it in at each step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


@contextmanager
def preserve_process_settings() -> Iterator[None]:
    """Restore what mmengine's runner sets: threads, start method, cuDNN's search and the seeds."""
    import cv2
    import numpy as np
    import torch

    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        start_method = multiprocessing.get_start_method(allow_none=True)
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
