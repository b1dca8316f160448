"""Atomic file writes."""

import errno
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mmseg_diff.errors import FileError

PathLike = str | os.PathLike[str]

_TEMPORARY_PREFIX = ".partial-"


@contextmanager
def translate_storage_errors(path: str | Path) -> Iterator[None]:
    """Convert ENOSPC, EDQUOT and EFBIG to a FileError that names ``path``."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise FileError(
            path,
            f"could not be written ({error.strerror}). Free some space, and run again or resume. "
            "The files that were finished are intact.",
        ) from error


def list_temporary_directories(directory: str | Path, extension: str) -> list[Path]:
    """List the directories left by interrupted writes of files with this ``extension``."""
    return list(Path(directory).glob(f"{_TEMPORARY_PREFIX}*-{extension}"))


def check_outputs(
    outputs: Iterable[Path],
    inputs: Iterable[PathLike | None],
    overwrite: bool,
    is_own_file: Callable[[Path], bool] = lambda path: False,
) -> None:
    """Raise unless writing ``outputs`` loses nothing. Every command calls this before it writes.

    An output may never be an input or another output, under any name or link. It may replace an
    existing file only if ``overwrite`` is set, or ``is_own_file`` finds that the command wrote it.
    """
    roles = {_get_identity(Path(path)): f"the input {path}" for path in set(inputs) if path}
    for path in outputs:
        if (identity := _get_identity(path)) in roles:
            raise FileError(path, f"is {roles[identity]} too. Choose another output path.")
        roles[identity] = "another output"
        if path.is_dir():
            raise FileError(path, "is a directory. Choose another output path.")
        if path.exists() and not overwrite and not is_own_file(path):
            raise FileError(path, "exists. Choose another output path, or pass --overwrite.")


def _get_identity(path: Path) -> object:
    """The inode identifies a file across hard links, mounts and case-insensitive names."""
    return ((stat := path.stat()).st_dev, stat.st_ino) if path.exists() else path.resolve()


@contextmanager
def write_file_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to ``path`` if the block succeeds.

    It is in a new hidden directory, which may also hold scratch files. GDAL's ``.aux.xml`` and
    ``.ovr`` sidecar files are moved with it, and outdated ones are removed.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    name_arguments = (f"-{path.suffix[1:]}", _TEMPORARY_PREFIX, path.parent)
    with translate_storage_errors(path), tempfile.TemporaryDirectory(*name_arguments) as directory:
        temporary_path = Path(directory) / path.name
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        for suffix in (".aux.xml", ".ovr"):
            sidecar, target = Path(f"{temporary_path}{suffix}"), Path(f"{path}{suffix}")
            if sidecar.exists():
                sidecar.replace(target)
            else:
                target.unlink(missing_ok=True)
        temporary_path.replace(path)


class Manifest:
    """The digests of the files that a command wrote below ``directory``, kept in a hidden file."""

    def __init__(self, directory: Path, name: str) -> None:
        self._directory, self._path = directory, directory / name
        self._lines = self._path.read_text("utf-8").splitlines() if self._path.exists() else []

    def _describe_file(self, path: Path) -> str:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        return f"{digest} {path.relative_to(self._directory).as_posix()!a}"

    def is_own_file(self, path: Path) -> bool:
        """Return whether ``path`` is recorded, and unchanged since."""
        return self._describe_file(path) in self._lines

    def record_files(self, paths: Iterable[Path]) -> None:
        self._lines = [self._describe_file(path) for path in paths if path.is_file()]
        with write_file_atomically(self._path) as temporary_path:
            temporary_path.write_text("\n".join(self._lines), "utf-8")
