"""Pairing of an image with its label, DSM and DTM: by name, by affixed name, or by extent."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath

from mmseg_diff.errors import FileError, InputError
from mmseg_diff.geo.raster.io import RASTER_SUFFIXES
from mmseg_diff.geo.raster.mosaic import build_mosaic
from mmseg_diff.geo.survey.footprints import FootprintIndex, read_footprint
from mmseg_diff.geo.survey.listing import describe_skipped_files, normalise_name, scan_directory

_IMAGE_AFFIXES = "image|img|rgb|rgbi|rgbir|rgbn|irrg|cir|ortho|sat|top|dop|leftimg8bit"
_AFFIXES = {
    "dsm": "dsm|ndsm|dem|dom|ndom|chm|agl|mns|height|elevation",
    "dtm": "dtm|dem|dgm|mnt|terrain|ground",
    "label": "label|lbl|lab|mask|msk|gt|gtfine|ground|truth|groundtruth|ann|annotation|seg"
    "|segmentation|class|classes|target|instance|color|colour|labelid|labeltrainid",
}
_MIN_COVERAGE, _FULL_COVERAGE = 0.5, 0.999


class FileIndex:
    """The files of one ``kind`` (``dsm``, ``dtm`` or ``label``) under ``directory``."""

    def __init__(
        self, directory: Path, kind: str, suffixes: tuple[str, ...] = RASTER_SUFFIXES
    ) -> None:
        self.directory = directory
        self.listing = scan_directory(directory, suffixes, keep_aliases=True)
        self._files = {normalise_name(name): path for name, path in self.listing.files.items()}
        self._affix_pattern = re.compile(f"({_IMAGE_AFFIXES}|{_AFFIXES[kind]})s?")

    def find_by_name(self, name: str) -> Path | None:
        """Return the file called ``name``, or else the one that differs by customary affixes."""
        if path := self.listing.files.get(name) or self._files.get(normalise_name(name)):
            return path
        paths = self._files_by_key.get(self._strip_affixes(name), [])
        if len(paths) > 1:  # Of a_rgb_mask and a_cir_mask, a_rgb takes the first.
            paths = [path for path in paths if PurePosixPath(name).name in path.stem]
        return paths[0] if len(paths) == 1 else None

    def find_by_extent(self, image: Path, min_coverage: float = _MIN_COVERAGE) -> list[Path]:
        """Return a file that covers ``image``, or else the tiles that cover most of it."""
        if not self._files or (footprint := read_footprint(image)) is None:
            return []
        # Tiles often share a placeholder georeference, so an equal grid is no evidence.
        matches = [
            (path, coverage)
            for path, coverage in self._footprints.query(footprint)
            if not (self._is_named_for_sibling(path, image) and read_footprint(path) == footprint)
        ]
        if sum(coverage for _, coverage in matches) < min_coverage:
            return []
        paths = [path for path, coverage in matches if coverage >= _FULL_COVERAGE]
        candidates = paths or sorted(path for path, _ in matches)
        paths_by_footprint: dict[object, Path] = {}
        for path in candidates:
            if (other := paths_by_footprint.setdefault(read_footprint(path), path)) != path:
                raise FileError(
                    other,
                    f"and {path} both cover {image}, and neither has its name. Give the correct "
                    "one the image's name, or remove the other.",
                )
        if footprint in paths_by_footprint:
            return [paths_by_footprint[footprint]]
        return paths[:1] or candidates

    def describe_skipped_files(self, paired_paths: Container[Path | None]) -> list[str]:
        paths = [path for path in self.listing.files.values() if path not in paired_paths]
        reason = "as no image has the same name or extent"
        return self.listing.notes + describe_skipped_files(paths, reason)

    def _is_named_for_sibling(self, path: Path, image: Path) -> bool:
        """Whether ``path`` has the name of another image in the directory of ``image``."""
        siblings = _list_stems(image.parent, _get_mtime(image.parent), self._affix_pattern)
        return not siblings.get(self._strip_affixes(path.stem), set()) <= {image.stem}

    def _strip_affixes(self, name: str) -> str:
        return _strip_affixes(name, self._affix_pattern)

    @cached_property
    def _files_by_key(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for name, path in self._files.items():
            files[self._strip_affixes(name)].append(path)
        return files

    @cached_property
    def _footprints(self) -> FootprintIndex[Path]:
        paths = {path.resolve(): path for path in self._files.values()}.values()
        return FootprintIndex((path, read_footprint(path), None) for path in paths)


def _strip_affixes(name: str, pattern: re.Pattern[str]) -> str:
    directory, _, stem = normalise_name(name).casefold().rpartition("/")
    words = [word for word in re.split(r"[_. -]|(?<=[a-z]{2})(?=\d+$)", stem) if word]
    return f"{directory}/{'_'.join(word for word in words if not pattern.fullmatch(word))}"


@lru_cache(maxsize=8)
def _list_stems(directory: Path, mtime_ns: int, pattern: re.Pattern[str]) -> dict[str, set[str]]:
    stems = defaultdict(set)
    for stem, suffix in map(os.path.splitext, os.listdir(directory)):
        if suffix.lower() in RASTER_SUFFIXES:
            stems[_strip_affixes(stem, pattern)].add(stem)
    return stems


def find_height_file(
    image: Path, name: str, directory: Path | None, kind: str = "dsm"
) -> Path | None:
    """Return the DSM or DTM of ``image``, or None. Several tiles over it become a virtual mosaic.

    Args:
        name: The path of ``image`` without suffix, relative to the directory that was listed.
        directory: None for the directory called ``kind`` beside that of the images.
        kind: ``dsm`` or ``dtm``.
    """
    paths = find_height_tiles(image, list(iterate_height_indices(image, name, directory, kind)))
    return build_mosaic(paths) if len(paths) > 1 else next(iter(paths), None)


def find_height_tiles(
    image: Path, searches: list[tuple[FileIndex, str | None]], uses_extent: bool = True
) -> list[Path]:
    """Return the file or tiles of ``image``, given the items of :func:`iterate_height_indices`."""
    for index, name in searches:
        if name and (path := index.find_by_name(name)):
            return [path]
    matches = (index.find_by_extent(image) for index, _ in searches if uses_extent)
    return next(filter(None, matches), [])


def describe_unpaired_heights(
    images: Mapping[str, Path], directory: Path | None, kind: str
) -> list[str]:
    """Return notes on the DSMs or DTMs that pair with none of one directory's ``images``."""
    paired_paths: set[Path] = set()
    for name, image in images.items():
        with suppress(InputError):  # find_height_file reports the error.
            searches = list(iterate_height_indices(image, name, directory, kind))
            paired_paths.update(find_height_tiles(image, searches))
    name, image = next(iter(images.items()))
    index = find_height_index(image, name, directory, kind)
    return index.describe_skipped_files(paired_paths) if index else []


def find_height_index(
    image: Path, name: str, directory: Path | None, kind: str, root: Path | None = None
) -> FileIndex | None:
    """Return the innermost index that serves the whole directory in which ``image`` was listed."""
    top_level_image = image.absolute().parents[name.count("/")] / image.name
    searches = iterate_height_indices(top_level_image, image.stem, directory, kind, root)
    return next((index for index, _ in searches), None)


def iterate_height_indices(
    image: Path, name: str, directory: Path | None, kind: str, root: Path | None = None
) -> Iterator[tuple[FileIndex, str | None]]:
    """Yield each directory to search, with the image's name in it, or None if it has none.

    Args:
        root: The directory outside which nothing is searched.
    """
    if directory:
        candidates: list[tuple[Path, str | None]] = [(directory, name)]
    else:
        siblings = _list_sibling_directories(image.parent.absolute(), name.count("/"), kind, root)
        candidates = [(path, image.stem if has_names else None) for path, has_names in siblings]
    for path, relative_name in candidates:
        if mtime_ns := _get_mtime(path):
            yield _build_index(path, kind, mtime_ns), relative_name


@lru_cache(maxsize=256)
def _list_sibling_directories(
    parent: Path, depth: int, kind: str, root: Path | None
) -> list[tuple[Path, bool]]:
    """``images/a`` pairs with ``dsm/a``, and by extent alone with all of ``dsm``."""
    directories: dict[Path, bool] = {}
    for level, ancestor in enumerate([parent, *parent.parents]):
        if root and ancestor == root.absolute():
            break
        if level in (0, 1, depth, depth + 1) or ancestor.name in ("images", "img_dir"):
            for sibling in (ancestor.parent / kind, ancestor.parent / kind.upper()):
                directories.setdefault(sibling / parent.relative_to(ancestor), True)
                directories.setdefault(sibling, False)
    return list(directories.items())


def _get_mtime(directory: Path) -> int:
    """Return a positive number that changes with the entries of ``directory``, or else 0."""
    return abs(os.stat(directory).st_mtime_ns) + 1 if os.path.isdir(directory) else 0


@lru_cache(maxsize=32)
def _build_index(directory: Path, kind: str, mtime_ns: int) -> FileIndex:
    return FileIndex(directory, kind)
