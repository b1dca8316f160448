"""The ``mmseg-diff`` command. Its modules import the heavy libraries only when a command runs."""

import argparse
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from types import ModuleType

from mmseg_diff import __version__, apis, process
from mmseg_diff.cli import (
    check,
    choose_k,
    compare,
    demo,
    export,
    info,
    init,
    predict,
    score,
    test,
    train,
)
from mmseg_diff.errors import InputError

_COMMANDS = (demo, init, check, train, test, predict, score, compare, info, export, choose_k)
_MMSEG_COMMANDS = (demo, check, train, test, predict, compare, export)


class _StdoutHandler(logging.Handler):
    """Prints to the current ``sys.stdout``, which a progress bar replaces."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), flush=True)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mmseg-diff", description="Train segmentation models on aerial imagery, and map with them."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(module=module)
    return parser


def _import_libraries(module: ModuleType, is_lazy: bool) -> None:
    """Import the function of ``apis`` that the command in ``module`` calls."""
    from mmseg_diff.lazy_imports import defer_imports

    with process.freeze_new_objects(), defer_imports() if is_lazy else nullcontext():
        getattr(apis, module.__name__.rpartition(".")[2])


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(build_parser().parse_args(arguments))
    module = options.pop("module")
    logger = logging.getLogger("mmseg_diff")
    logger.handlers = [_StdoutHandler()]
    logger.setLevel(logging.INFO)
    process.tune_allocator()
    # Slurm and torchrun stop a job with SIGTERM. Unwinding stops children and removes temporaries.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    is_new_process = "torch" not in sys.modules
    # A user's module may depend on anything that mmseg registers, or leave files open.
    is_lazy = module is predict and not options["imports"]
    skips_teardown = is_new_process and is_lazy and arguments is None
    try:
        with process.skip_teardown_on_success() if skips_teardown else nullcontext():
            if is_new_process:
                process.tune_threads()
                if module in _MMSEG_COMMANDS:
                    _import_libraries(module, is_lazy)
            module.run(**options)
    except (InputError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)  # If rank 0 has the same error, it reports it and ends the job.
        sys.exit(f"mmseg-diff: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
