"""Pairing of each map with its reference, and discovery of the files that describe a reference."""

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygons import VECTOR_SUFFIXES
from mmseg_diff.geo.raster.io import RASTER_SUFFIXES
from mmseg_diff.geo.survey.listing import describe_skipped_files, list_files
from mmseg_diff.geo.survey.pairing import FileIndex
from mmseg_diff.geo.writers.pictures import is_own_picture

logger = logging.getLogger(__name__)

_BY_PRODUCT_SUFFIX = re.compile(r"_(probabilities|uncertainty|preview)$")
_MAP_SUFFIX = re.compile(r"[_. -](pred|predicted|prediction|map|classified|result)s?$", re.I)


class ScenePair(NamedTuple):
    """A map and its reference. ``is_shared`` means that other maps have the same reference."""

    name: str
    map: Path
    reference: Path
    is_shared: bool = False


def list_scene_pairs(map_path: Path, reference_path: Path) -> list[ScenePair]:
    """Each path is a file or a directory. A warning names the files that have no counterpart."""
    for path in (map_path, reference_path):
        if not path.exists():
            raise FileError(path, "does not exist. Check the path.")
    maps = _list_maps(map_path) if map_path.is_dir() else {map_path.stem: map_path}
    if not reference_path.is_dir():
        return [ScenePair(name, path, reference_path, len(maps) > 1) for name, path in maps.items()]
    index = FileIndex(reference_path, "label", (*RASTER_SUFFIXES, *VECTOR_SUFFIXES))
    pairs, unpaired_maps = [], []
    for name, path in maps.items():
        if reference := index.find_by_name(name) or index.find_by_name(_MAP_SUFFIX.sub("", name)):
            pairs.append(ScenePair(name, path, reference))
        else:
            unpaired_maps.append(path)
    if not pairs:
        raise FileError(
            reference_path,
            f"has no file with the name of a map, such as {unpaired_maps[0].name}. Give each "
            "reference its map's name, or pass one reference file for all maps.",
        )
    notes = describe_skipped_files(unpaired_maps, "as no reference has the same name")
    if map_path.is_dir():
        paired_paths = {pair.reference for pair in pairs}
        unpaired_references = (p for p in index.listing.files.values() if p not in paired_paths)
        notes += describe_skipped_files(unpaired_references, "as no map has the same name")
    for note in notes:
        logger.warning(note)
    return pairs


def _list_maps(directory: Path) -> dict[str, Path]:
    """List the rasters, except those that ``predict`` and ``score`` write beside a map."""
    files = list_files(directory, is_output=is_own_picture)
    maps = {
        name: path
        for name, path in files.items()
        if (map_name := _BY_PRODUCT_SUFFIX.sub("", name)) == name or map_name not in files
    }
    if not maps:
        raise FileError(directory, "contains no raster map. Check the path.")
    return maps


def find_data_file(reference_path: Path, stem: str, suffixes: tuple[str, ...]) -> Path | None:
    """Return the nearest such file beside the reference, or in its data directory.

    The data directory of ``DATA/val/labels/NAME.tif`` and of ``DATA/val/labels`` is ``DATA``.
    """
    path = Path(os.path.abspath(reference_path))
    directory = path if path.is_dir() else path.parent
    directories = [directory, *directory.parents[:2]]
    names = {f"{stem}{suffix}" for suffix in suffixes}
    files = (file for parent in directories for file in sorted(parent.glob("*.*")))
    candidates = (file for file in files if file.name.lower() in names)
    return next((file for file in candidates if file.is_file() and file != path), None)
