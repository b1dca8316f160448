"""Finding a benchmark's files by name, however its archives were unpacked."""

import filecmp
import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np

from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.io import open_raster, read_bands
from mmseg_diff.geo.raster.windows import iterate_blocks

_ARCHIVE_SUFFIXES = (".zip", ".rar", ".7z", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class Download:
    """The files at any depth under ``root``. All matching is case-insensitive."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = list(_walk_files(root, ()))

    def find_files(self, name_pattern: str) -> dict[str, list[Path]]:
        """Group the files whose name matches a regular expression by its first capture group.

        The group holds numbers joined by underscores. Keys have no leading zeros: ``02_10`` is
        ``2_10``.
        """
        files_by_id = defaultdict(list)
        for path in self.files:
            if match := re.fullmatch(name_pattern, path.name, re.IGNORECASE):
                file_id = "_".join(str(int(number)) for number in match[1].split("_"))
                files_by_id[file_id].append(path)
        return dict(files_by_id)

    def get_directory_names(self, path: Path) -> list[str]:
        """Return the lower-case directory names from ``path`` up to the root, nearest first."""
        return [name.lower() for name in reversed(path.parent.relative_to(self.root).parts)]

    def filter_by_directory(self, paths: Sequence[Path], patterns: Sequence[str]) -> list[Path]:
        """Return the paths under the first glob pattern that any directory matches, if any.

        Paths directly in a matching directory have priority over those in its subdirectories.
        """
        for pattern, depth in product(patterns, (1, None)):
            if matches := [
                path
                for path in paths
                if fnmatch.filter(self.get_directory_names(path)[:depth], pattern.lower())
            ]:
                return matches
        return []

    def select_file(self, copies: Sequence[Path], directories: Sequence[str] = ()) -> Path:
        """Select one of a file's copies: by the priority of ``directories``, then any if equal."""
        selected, *others = self.filter_by_directory(copies, directories) or copies
        for other in others:
            if not have_equal_pixels(selected, other):
                raise FileError(
                    selected,
                    f"and {other} match the same benchmark file, but their pixels "
                    f"differ. Move the incorrect one out of {self.root}.",
                )
        return selected

    def build_missing_error(self, reason: str, path: Path | None = None) -> FileError:
        """Return an error about ``path``, by default the root, that lists the archives found."""
        if archives := [_describe_archive(file) for file in self.files if _is_archive(file.name)]:
            remedy = "Archives are not read. Unpack these, each into its own directory:"
            reason += "\n- ".join([f"\n{remedy}", *archives])
        return FileError(path or self.root, reason)


def have_equal_pixels(first_path: Path, second_path: Path) -> bool:
    """Compare two rasters, whose format and compression may differ."""
    if first_path.samefile(second_path) or filecmp.cmp(first_path, second_path, shallow=False):
        return True
    with open_raster(first_path) as first, open_raster(second_path) as second:
        indexes = list(first.indexes)
        return (first.count, first.shape) == (second.count, second.shape) and all(
            np.array_equal(
                read_bands(first, indexes, window=window),
                read_bands(second, indexes, window=window),
                equal_nan=True,
            )
            for window in iterate_blocks(first.shape)
        )


def _walk_files(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield files in sorted order. Follows symlinks, except those that would form a cycle."""
    target = directory.resolve()
    if any(ancestor.is_relative_to(target) for ancestor in ancestors):
        return
    # os.walk yields nothing for an unreadable directory, such as lost+found.
    _, directory_names, file_names = next(os.walk(directory), ("", [], []))
    for name in sorted(file_names):
        if not name.startswith(".") and os.path.isfile(directory / name):
            yield directory / name
    for name in sorted(directory_names):
        if not name.lower().startswith((".", "__macosx")):
            yield from _walk_files(directory / name, (*ancestors, target))


def _is_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVE_SUFFIXES) and not Path(name).name.startswith(".")


def _describe_archive(path: Path) -> str:
    """Format the path and, for a zip file, its nested archives, as in the ISPRS downloads."""
    with suppress(BadZipFile, OSError), ZipFile(path) as archive:
        if nested := [name for name in archive.namelist() if _is_archive(name)]:
            return f"{path}, and then the archives in it: {', '.join(nested)}"
    return str(path)
