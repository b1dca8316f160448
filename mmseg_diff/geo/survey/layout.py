"""Discovery of the scenes in a data directory."""

from dataclasses import replace
from pathlib import Path

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygons import VECTOR_SUFFIXES, is_vector_file
from mmseg_diff.geo.raster.io import RASTER_SUFFIXES
from mmseg_diff.geo.raster.mosaic import build_mosaic
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.footprints import read_footprint
from mmseg_diff.geo.survey.holdout import Holdout, get_default_holdout
from mmseg_diff.geo.survey.listing import describe_skipped_files, scan_directory
from mmseg_diff.geo.survey.pairing import (
    FileIndex,
    find_height_index,
    find_height_tiles,
    iterate_height_indices,
)
from mmseg_diff.geo.writers.signatures import is_earlier_output

_SPLITS = ("train", "val", "test")
UNLABELLED_SPLITS = ("unlabelled", "unlabeled")
#: The directories that hold input files, in lower case.
INPUT_DIRECTORY_NAMES = ("images", "labels", "img_dir", "ann_dir", "dsm", "dtm")


def _find_split_directories(root: Path, split: str) -> tuple[Path, Path] | None:
    """Return the image and label directories of ``split``, which is empty for no splits."""
    layouts = [
        (root / split / "images", root / split / "labels"),
        (root / "images" / split, root / "labels" / split),
        (root / "img_dir" / split, root / "ann_dir" / split),
    ]
    return next((directories for directories in layouts if directories[0].is_dir()), None)


def has_split(root: Path, split: str) -> bool:
    return _find_split_directories(root, split) is not None


def has_training_images(root: Path) -> bool:
    return has_split(root, "train") or has_split(root, "")


def has_only_unlabelled_scenes(root: Path) -> bool:
    return bool(_find_unlabelled_split(root)) and not has_training_images(root)


def _find_unlabelled_split(root: Path) -> str | None:
    return next((split for split in UNLABELLED_SPLITS if has_split(root, split)), None)


def scan_unlabelled_scenes(root: Path, uses_heights: bool) -> tuple[list[Scene], list[str]]:
    """Return the scenes of ``unlabelled/images``, and notes on the skipped files."""
    if not (split := _find_unlabelled_split(root)):
        return [], []
    return scan_scenes(root, split, uses_heights)


def list_split_scenes(root: Path, split: str) -> list[Scene]:
    return scan_split(root, split)[0]


def scan_split(
    root: Path, split: str, holdout: Holdout | None = None, uses_heights: bool = True
) -> tuple[list[Scene], list[str]]:
    """Return the scenes of ``train``, ``val`` or ``test``, and notes on the skipped files.

    Without a ``val`` directory, ``holdout`` divides the training scenes. ``test`` falls back to
    ``val``.
    """
    if split != "train" and has_split(root, split):
        return scan_scenes(root, split, uses_heights)
    if split not in _SPLITS:
        raise FileError(root, f"has no split {split!r}. Use train, val or test.")
    if has_split(root, "val"):
        return scan_scenes(root, "train" if split == "train" else "val", uses_heights)
    scenes, notes = scan_scenes(root, "train", uses_heights)
    if holdout and not holdout.select_scenes(scenes, "val"):
        notes.append(f"No scene of the config's holdout is in {root}, so others are held out.")
        holdout = None
    return (holdout or get_default_holdout(root, scenes)).select_scenes(scenes, split), notes


def scan_scenes(root: Path, split: str, uses_heights: bool = True) -> tuple[list[Scene], list[str]]:
    """Return every scene in the directory of a split, and notes on the skipped files."""
    if not root.is_dir():
        raise FileError(root, "does not exist. Check the path.")
    directories = _find_split_directories(root, split) or _find_split_directories(root, "")
    if directories is None:
        raise FileError(
            root,
            f"has no {split}/images or images directory. Arrange it as "
            "{train,val}/{images,labels,dsm}/NAME.tif; dsm and the splits are optional.",
        )
    image_directory, label_directory = directories
    images = scan_directory(image_directory)
    if not images.files:
        reason = f"contains no images. Add {', '.join(RASTER_SUFFIXES)} files."
        raise FileError(image_directory, " ".join([reason, *images.notes]))
    parents = list(dict.fromkeys([label_directory.parent, root]))
    area = _find_named_file(parents, "labelled_area", VECTOR_SUFFIXES)
    scenes = [Scene(name, path, labelled_area=area) for name, path in images.files.items()]
    notes: list[str] = []
    if split not in UNLABELLED_SPLITS:
        scenes, notes = _pair_labels(scenes, label_directory, parents, area)
    # An image with a label of its own is no output, which spares opening every file.
    outputs = {
        s.image for s in scenes if (s.shared_label or not s.label) and is_earlier_output(s.image)
    }
    scenes = [scene for scene in scenes if scene.image not in outputs] or scenes
    notes += describe_skipped_files(sorted(outputs), "as earlier output of mmseg-diff")
    for kind in ("dsm", "dtm"):
        scenes, height_notes = _pair_heights(scenes, root, kind, uses_heights)
        notes += height_notes
    return scenes, [*images.notes, *notes, *_describe_unknown_directories(root, split)]


def _find_named_file(directories: list[Path], stem: str, suffixes: tuple[str, ...]) -> Path | None:
    paths = (path for directory in directories for path in sorted(directory.glob(f"{stem}.*")))
    return next((path for path in paths if path.suffix.lower() in suffixes), None)


def _pair_labels(
    scenes: list[Scene], directory: Path, parents: list[Path], area: Path | None
) -> tuple[list[Scene], list[str]]:
    """Pair by name, or else share the only label file, or else pair rasters by extent."""
    index = FileIndex(directory, "label", RASTER_SUFFIXES + VECTOR_SUFFIXES)
    paths = [path for path in index.listing.files.values() if path != area]
    labels = [index.find_by_name(scene.name) for scene in scenes]
    named_paths, shared_label = set(labels), None
    if not paths:
        shared_label = _find_named_file(parents, "labels", VECTOR_SUFFIXES) or _find_named_file(
            parents, "labels", RASTER_SUFFIXES
        )
    elif len(paths) == 1 and is_vector_file(paths[0]):
        shared_label = None if _has_image_name(paths[0], directory, scenes) else paths[0]
    elif len(paths) == 1 and paths[0] not in named_paths and read_footprint(paths[0]):
        shared_label = paths[0]
    paired_scenes = []
    for scene, label in zip(scenes, labels, strict=True):
        covering_label = shared_label
        if not (label or shared_label) and len(tiles := index.find_by_extent(scene.image)) == 1:
            # Another image's own label may be of another date.
            covering_label = None if tiles[0] in named_paths else tiles[0]
        paired_scenes.append(
            replace(scene, label=covering_label or label, shared_label=bool(covering_label))
        )
    return paired_scenes, index.describe_skipped_files({area, *(s.label for s in paired_scenes)})


def _has_image_name(path: Path, directory: Path, scenes: list[Scene]) -> bool:
    name = path.relative_to(directory).with_suffix("").as_posix()
    return any(scene.name == name for scene in scenes)


def _pair_heights(
    scenes: list[Scene], root: Path, kind: str, uses_heights: bool
) -> tuple[list[Scene], list[str]]:
    """Fill the field ``kind``. Unless heights are used, only names pair, which opens no file."""
    paired_scenes, paired_paths = [], set()
    for scene in scenes:
        searches = list(iterate_height_indices(scene.image, scene.name, None, kind, root))
        tiles = find_height_tiles(scene.image, searches, uses_heights)
        path = build_mosaic(tiles) if len(tiles) > 1 else next(iter(tiles), None)
        paired_paths.update(tiles)
        paired_scenes.append(replace(scene, **{kind: path}))  # type: ignore[arg-type]
    index = find_height_index(scenes[0].image, scenes[0].name, None, kind, root)
    if not uses_heights or index is None:
        return paired_scenes, []
    paths = list(index.listing.files.values())
    if kind == "dsm" and len(paths) == 1 and not _has_image_name(paths[0], index.directory, scenes):
        # The reader explains why the only DSM does not fit an image.
        return [
            scene if scene.dsm else replace(scene, dsm=paths[0], shared_dsm=True)
            for scene in paired_scenes
        ], index.listing.notes
    # A directory that all splits share also holds the files of the others.
    is_shared = index.directory.parent == root.absolute() and has_split(root, "val")
    return paired_scenes, [] if is_shared else index.describe_skipped_files(paired_paths)


def _describe_unknown_directories(root: Path, split: str) -> list[str]:
    known_names = (*INPUT_DIRECTORY_NAMES, *_SPLITS, *UNLABELLED_SPLITS, "DSM", "DTM", "work_dirs")
    parents = [root, root / split]
    parents += [root / name for name in ("images", "img_dir") if (root / name / split).is_dir()]
    paths = [
        path
        for parent in parents
        for path in sorted(parent.glob("[!._]*/"))
        if path.name not in known_names
    ]
    return describe_skipped_files(
        paths, "as the directories read are {train,val,test,unlabelled}/{images,labels,dsm,dtm}"
    )
