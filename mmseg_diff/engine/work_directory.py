"""A run's work directory: its default path, its lock and its result files."""

import errno
import json
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process, master_only
from mmengine.runner import Runner

from mmseg_diff.config_values import escape_braces
from mmseg_diff.errors import FileError
from mmseg_diff.files import check_outputs, list_temporary_directories, write_file_atomically

TEST_METRICS_NAME = "test_metrics.json"
_OWNER_FILE = ".config"
_RESULT_PATTERNS = ["model.pth", "iter_*.pth", "best_*.pth", "last_checkpoint"]
_RESULT_PATTERNS += ["metrics.json", TEST_METRICS_NAME]


def choose_work_directory(config: Path) -> Path:
    """Return ``work_dirs/NAME``, or ``work_dirs/MODEL_NAME`` if another model's config has that.

    Configs such as ``configs/pkdiff/vaihingen.py`` and ``configs/rndiff/vaihingen.py`` have one
    name. The first to run records itself in the directory, so each always gets the same one.
    """
    directory, parents = Path("work_dirs", config.stem), config.resolve().parent.parts
    if "configs" not in parents[-3:]:
        return directory
    name = "_".join([*parents[len(parents) - parents[::-1].index("configs") :], config.stem])
    if not directory.with_name(name).exists():
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / _OWNER_FILE).open("a+", encoding="utf-8") as file:
            print(name, file=file)  # Appending is atomic, so concurrent runs agree on line 1.
            file.seek(0)
            if file.readline() == f"{name}\n":
                return directory
    return directory.with_name(name)


@contextmanager
def lock_work_directory(work_dir: str) -> Iterator[None]:
    """Lock ``work_dir``, so that two runs cannot write checkpoints into it at once."""
    if sys.platform == "win32" or not is_main_process():
        yield
        return
    import fcntl

    with Path(work_dir, ".lock").open("w") as file:
        try:
            # The lock is released when the process exits.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Some file systems have no locks.
                raise FileError(
                    work_dir, "is locked by another training run. Pass a different --work-dir."
                ) from error
        yield


def find_start_checkpoint(work_dir: str, resume: bool, load_from: str | None) -> str | None:
    """Return the newest checkpoint if ``resume`` is set and one exists, and else ``load_from``.

    It is found by name, since ``last_checkpoint`` is stale after a move or an interrupted save.
    """
    if not resume:
        return load_from
    paths_by_step = {
        int(match[1]): str(path)
        for path in Path(work_dir).glob("*.pth")
        if (match := re.fullmatch(r"(?:iter|epoch)_(\d+)\.pth", path.name))
    }
    return paths_by_step[max(paths_by_step)] if paths_by_step else load_from


def is_run_result(path: Path, work_dir: Path) -> bool:
    """Return whether a run in ``work_dir`` would move or replace the file at ``path``."""
    results = (result for pattern in _RESULT_PATTERNS for result in work_dir.glob(pattern))
    return path.resolve() in [result.parent.resolve() / result.name for result in results]


def choose_test_metrics_path(runner: Runner) -> Path:
    """Return ``metrics.json``, or ``test_metrics.json`` if that is a training's or the user's."""
    path = Path(runner.work_dir, "metrics.json")
    if any(path.parent.glob("*.pth")) or (path.exists() and not _is_metrics_file(path)):
        path = path.with_name(TEST_METRICS_NAME)
    check_outputs([path], [], runner.cfg.get("overwrite", False), _is_metrics_file)
    return path


def _is_metrics_file(path: Path) -> bool:
    text = path.read_bytes()
    return all(key in text for key in (b'"per_class": ', b'"confusion": ', b'"scenes": '))


@master_only
def write_metrics(runner: Runner, evaluator: Any, path: Path) -> None:
    """Write the scores to ``path``, and to ``log_dir``, which no later run changes."""
    for report in filter(None, (getattr(metric, "report", None) for metric in evaluator.metrics)):
        for output_path in (path, Path(runner.log_dir, "metrics.json")):
            with write_file_atomically(output_path) as temporary_path:
                temporary_path.write_text(json.dumps(report, ensure_ascii=False), encoding="utf-8")
        runner.logger.info(f"Wrote {path}")


@master_only
def remove_partial_checkpoints(runner: Runner) -> None:
    for directory in list_temporary_directories(runner.work_dir, "pth"):
        shutil.rmtree(directory)


@master_only
def prepare_work_directory(runner: Runner) -> None:
    """Move what a new run would replace to ``before_TIME``, and save the config."""
    work_dir, source_path = Path(runner.work_dir), Path(runner.cfg.filename or "config.py")
    patterns = _RESULT_PATTERNS if runner.iter == 0 else ()
    previous_paths = [path for pattern in patterns for path in work_dir.glob(pattern)]
    config_path = work_dir / source_path.with_suffix(".py").name
    is_source = config_path.exists() and source_path.exists() and config_path.samefile(source_path)
    config_bytes = escape_braces(runner.cfg.pretty_text).encode()
    if runner.iter == 0 and config_path.exists() and not is_source:
        previous_paths += [config_path] if config_path.read_bytes() != config_bytes else []
    if previous_paths:
        directory = work_dir / f"before_{runner.timestamp}"
        directory.mkdir()
        for path in previous_paths:
            shutil.move(path, directory)
        runner.logger.warning(f"Moved the results of the previous run to {directory}.")
    if not is_source:
        with write_file_atomically(config_path) as temporary_path:
            temporary_path.write_bytes(config_bytes)
