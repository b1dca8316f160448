"""Listing of the files in a directory, with a note on each file that is omitted."""

import logging
import os
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mmseg_diff.errors import FileError, InputError
from mmseg_diff.geo.raster.io import RASTER_SUFFIXES, open_raster

logger = logging.getLogger(__name__)

_MAX_NAMED_FILES = 10
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_PREVIEW_SUFFIXES = (*_JPEG_SUFFIXES, ".png", ".bmp", ".webp", ".gif")
# World files, headers, metadata, overviews, masks, styles and the parts of a shapefile.
_SIDECAR_PATTERN = re.compile(
    r"(\.(tfw|tifw|tiffw|jgw|jpgw|jpw|jpegw|pgw|pngw|j2w|bpw|blw|bqw|wld|prj|qpj|hdr|xml|aux|rrd"
    r"|ige|rde|ovr|msk|stx|sta|enp|rpb|imd|qml|qmd|sld|clr|lyr|dbf|shx|cpg|sbn|sbx|qix|lock|md5"
    r"|gpkg-wal|gpkg-shm)|^thumbs\.db|^desktop\.ini)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    """``files`` maps relative paths without suffix to files. ``notes`` name the other files."""

    files: dict[str, Path]
    notes: list[str]


def list_files(
    directory: Path,
    suffixes: tuple[str, ...] = RASTER_SUFFIXES,
    is_output: Callable[[Path], bool] = lambda path: False,
) -> dict[str, Path]:
    """Return the ``files`` of :func:`scan_directory`, and log its notes."""
    listing = scan_directory(directory, suffixes, is_output=is_output)
    for note in listing.notes:
        logger.warning(note)
    return listing.files


def scan_directory(
    directory: Path,
    suffixes: tuple[str, ...] = RASTER_SUFFIXES,
    keep_aliases: bool = False,
    is_output: Callable[[Path], bool] = lambda path: False,
) -> Listing:
    """List the files under ``directory``, except hidden files, sidecars and previews.

    Args:
        keep_aliases: List a subdirectory under each link to it, and not only under one name.
        is_output: Identifies earlier outputs, which are omitted before names are compared.
    """
    paths_by_name: dict[str, list[Path]] = defaultdict(list)
    unknown_paths, output_paths = [], []
    for parts in sorted(_walk_files(directory, keep_aliases)):
        if _SIDECAR_PATTERN.search(parts[-1]):
            continue
        path = directory.joinpath(*parts)
        if path.suffix.lower() in suffixes and is_output(path):
            output_paths.append(path)
        elif path.suffix.lower() in suffixes or _is_envi_raster(path):
            paths_by_name["/".join([*parts[:-1], path.stem])].append(path)
        else:
            unknown_paths.append(path)
    files = {name: _select_original(paths) for name, paths in paths_by_name.items()}
    previews = [p for name, paths in paths_by_name.items() for p in paths if p is not files[name]]
    return Listing(
        files,
        describe_skipped_files(previews, "as the preview of a raster of the same name")
        + describe_skipped_files(output_paths, "as earlier output of mmseg-diff")
        + describe_skipped_files(unknown_paths, f"as the formats read are {' '.join(suffixes)}"),
    )


def describe_skipped_files(paths: Iterable[Path], reason: str) -> list[str]:
    """Return one note that names ``paths``, or no note if there are none."""
    if not (names := [str(path) for path in paths]):
        return []
    remainder = len(names) - _MAX_NAMED_FILES
    ending = f" and {remainder:,} more" if remainder > 0 else ""
    return [f"Skipped {', '.join(names[:_MAX_NAMED_FILES])}{ending}, {reason}."]


def normalise_name(name: str) -> str:
    """macOS decomposes the accented letters in file names, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _walk_files(root: Path, keep_aliases: bool) -> Iterator[tuple[str, ...]]:
    """Yield the relative path components of each file. Links are followed last, without loops."""
    pending: deque[tuple[tuple[str, ...], tuple[Path, ...]]] = deque([((), ())] * root.is_dir())
    visited: set[Path] = set()
    while pending:
        parts, ancestors = pending.popleft()
        target = root.joinpath(*parts).resolve()
        is_loop = any(ancestor.is_relative_to(target) for ancestor in ancestors)
        if is_loop or (target in visited and not keep_aliases):
            continue
        visited.add(target)
        for entry in _list_entries(root.joinpath(*parts)):
            if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
                yield (*parts, entry.name)
            else:
                enqueue = pending.append if entry.is_symlink() else pending.appendleft
                enqueue(((*parts, entry.name), (*ancestors, target)))


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            hidden_prefixes = (".", "__MACOSX", "lost+found")
            visible_entries = (e for e in entries if not e.name.startswith(hidden_prefixes))
            return sorted(visible_entries, key=lambda entry: entry.name)
    except PermissionError:
        logger.warning("Skipped %s, as there is no permission to read it.", directory)
        return []


def _is_envi_raster(path: Path) -> bool:
    """ENVI's data file has a generic suffix or none, and is identified by its header."""
    return path.suffix.lower() in ("", ".dat", ".bin", ".raw") and any(
        header.is_file() for header in (path.with_suffix(".hdr"), Path(f"{path}.hdr"))
    )


def _select_original(paths: Sequence[Path]) -> Path:
    """Of files with one name, return the one of which all others are previews."""
    with suppress(InputError):
        for path in paths:
            if all(other is path or _is_preview(other, path) for other in paths):
                return path
    raise FileError(paths[0], f"and {paths[1]} have the same name. Remove or rename one.")


def _is_preview(path: Path, original: Path) -> bool:
    """A PNG of the original's size is no preview, since it may as well be a mask."""
    if path.suffix.lower() not in _PREVIEW_SUFFIXES:
        return False
    with open_raster(path) as picture, open_raster(original) as raster:
        if picture.shape != raster.shape:
            return picture.width < raster.width and picture.height < raster.height
    return (
        path.suffix.lower() in _JPEG_SUFFIXES and original.suffix.lower() not in _PREVIEW_SUFFIXES
    )
