"""Exclusive locks on output paths, so that concurrent jobs never write one file."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mmseg_diff.files import translate_storage_errors


@contextmanager
def lock_outputs(paths: Iterable[Path]) -> Iterator[None]:
    """Wait for the lock of each path. All jobs lock in sorted order, which prevents deadlock."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            for lock_path in sorted(set(map(_get_lock_path, paths))):
                stack.enter_context(_hold_lock(lock_path))
        yield


def _get_lock_path(path: Path) -> Path:
    """The name has a fixed length, and ignores case as some file systems do."""
    digest = hashlib.sha256(os.fsencode(path.name.casefold())).hexdigest()[:16]
    return path.parent.resolve() / f".partial-{digest}.lock"


@contextmanager
def _hold_lock(lock_path: Path) -> Iterator[None]:
    """The kernel releases the lock of a killed process, and the next holder deletes the file."""
    import fcntl

    while True:
        with translate_storage_errors(lock_path.parent):
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            file = lock_path.open("a")
        with file:
            with suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            if _is_linked(file.fileno(), lock_path):
                try:
                    yield
                finally:
                    lock_path.unlink(missing_ok=True)
                return


def _is_linked(descriptor: int, path: Path) -> bool:
    """Return False if the previous holder deleted the file while this process waited for it."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False
