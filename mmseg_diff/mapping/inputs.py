"""The images that a job maps, and the DSM and DTM of each."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmseg_diff.errors import FileError
from mmseg_diff.geo.raster.urls import RemotePath
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.listing import list_files, scan_directory
from mmseg_diff.geo.survey.pairing import describe_unpaired_heights, find_height_file
from mmseg_diff.geo.writers.signatures import is_earlier_output

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeightSources:
    """Each path is one file for all images, a directory, or None for the sibling directory.

    Attributes:
        without_height: No DSM is read or looked for.
    """

    dsm: Path | None = None
    dtm: Path | None = None
    without_height: bool = False

    def __post_init__(self) -> None:
        for path in (self.dsm, self.dtm):
            if path and not (isinstance(path, RemotePath) or path.exists()):
                raise FileError(path, "does not exist. Check the path.")

    def build_scene(self, name: str, image: Path, image_count: int) -> Scene:
        if self.without_height:
            return Scene(name, image, without_height=True)

        def find_file(path: Path | None, kind: str) -> Path | None:
            if not path.is_dir() if path else isinstance(image, RemotePath):
                return path  # A URL has no sibling directories.
            return find_height_file(image, name, path, kind)

        dsm, dtm = find_file(self.dsm, "dsm"), find_file(self.dtm, "dtm")
        if self.dtm and not dtm:
            logger.warning("No file in %s covers %s, so it has no terrain model.", self.dtm, image)
        return Scene(name, image, dsm, shared_dsm=dsm == self.dsm and image_count > 1, dtm=dtm)

    def log_unpaired_files(self, images: dict[str, Path]) -> None:
        """Name the files in the height directories that none of a directory's ``images`` uses."""
        for kind, path in (("dsm", self.dsm), ("dtm", self.dtm)):
            if not self.without_height and (path is None or path.is_dir()):
                for note in describe_unpaired_heights(images, path, kind):
                    logger.warning(note)

    def list_paths(self) -> list[Path]:
        """Return all files of both sources, including those that no image uses."""
        return [
            file
            for path in filter(None, (self.dsm, self.dtm))
            for file in (scan_directory(path).files.values() if path.is_dir() else [path])
        ]


def find_images(sources: Sequence[Path], output_paths: Sequence[Path]) -> dict[str, Path]:
    """Map each scene's name to its image. ``sources`` are files and directories."""
    images: dict[str, Path] = {}
    for source in sources:
        source_images = {source.stem: source}
        if source.is_dir():
            directory = source / "images" if (source / "images").is_dir() else source
            if directory.resolve() in map(Path.resolve, output_paths):
                raise FileError(directory, "holds the inputs. Write the maps to another directory.")
            source_images = _list_images(directory)
        for name, path in source_images.items():
            if images.setdefault(name, path) != path:
                raise FileError(
                    images[name],
                    f"and {path} would give maps of the same name. Pass a directory "
                    "that holds both, or map them in two runs.",
                )
    return images


def _list_images(directory: Path) -> dict[str, Path]:
    files = list_files(directory, is_output=is_earlier_output)
    if not files:
        raise FileError(directory, "holds no images. Check the path.")
    return files
