"""The old maps and the corrections of a run, paired with its scenes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from rasterio.io import DatasetReader

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.marks import Mark, MarkFile
from mmseg_diff.geo.labels.polygon_file import list_vector_files
from mmseg_diff.geo.labels.polygons import VECTOR_SUFFIXES
from mmseg_diff.geo.labels.prior import PriorReader
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.raster.align import NoOverlapError
from mmseg_diff.geo.raster.io import RASTER_SUFFIXES, open_raster
from mmseg_diff.geo.raster.sources import compute_fingerprint
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.pairing import FileIndex


class GuidanceFiles:
    """Reads a scene's prior and marks. One file may serve many scenes, and need not cover each.

    Args:
        prior: A file, or a directory whose files pair with the images by name or else by extent.
    """

    def __init__(self, prior: Path | None, corrections: Path | None, legend: Legend) -> None:
        if prior and not prior.exists():
            raise FileError(prior, "does not exist. Check the path.")
        self._prior, self._legend, self._index = prior, legend, None
        if prior and prior.is_dir():
            self._index = FileIndex(prior, "label", (*RASTER_SUFFIXES, *VECTOR_SUFFIXES))
        self._marks = MarkFile(corrections, legend) if corrections else None

    def list_paths(self) -> list[Path]:
        paths = [*self._index.listing.files.values()] if self._index else [self._prior]
        return [*filter(None, paths), *([] if self._marks is None else [self._marks.path])]

    def _find_priors(self, scene: Scene) -> list[Path]:
        if self._index is None:
            return [self._prior] if self._prior else []
        path = self._index.find_by_name(scene.name)
        return [path] if path else self._index.find_by_extent(scene.image, min_coverage=0)

    def check_overlap(self, scenes: Sequence[Scene]) -> None:
        """Raise unless the prior and the marks each apply to at least one of ``scenes``."""
        for check_scene in (self._check_prior, self._check_marks):
            first_error = None
            for scene in scenes:
                try:
                    check_scene(scene)
                    break
                except FileError as error:
                    if not isinstance(error, NoOverlapError) and Path(error.path) != scene.image:
                        raise
                    first_error = first_error or error
            else:
                if first_error:
                    raise first_error

    def _check_prior(self, scene: Scene) -> None:
        if self._index and not self._find_priors(scene):
            raise NoOverlapError(
                self._index.directory,
                f"has no file with the name or the extent of any image, such as {scene.image}. "
                "Give each old map the name of its image.",
            )
        if self._prior and not self._index:
            with open_raster(scene.image) as image:
                PriorReader([self._prior], image, self._legend)

    def _check_marks(self, scene: Scene) -> None:
        if self._marks:
            with open_raster(scene.image) as image:
                if next(self._marks.iterate_marks(image), None) is None:
                    raise self._marks.build_overlap_error(image)

    def open_prior(
        self,
        scene: Scene,
        image: DatasetReader,
        warn: Callable[[str], None],
        tiles: Sequence[Scene] = (),
    ) -> PriorReader | None:
        """Open the prior of ``scene``, or those of the ``tiles`` that it consists of."""
        if paths := [*dict.fromkeys(p for s in tiles or [scene] for p in self._find_priors(s))]:
            # A file that was paired with this scene must overlap it.
            with suppress(*[] if self._index else [NoOverlapError]):
                prior = PriorReader(paths, image, self._legend)
                for note in prior.notes:
                    warn(note)
                return prior
        if self._prior:
            warn(f"{self._prior} does not cover {scene.image}, so that is mapped without a prior.")
        return None

    def list_marks(self, image: DatasetReader) -> list[Mark]:
        return list(self._marks.iterate_marks(image)) if self._marks else []

    def compute_fingerprint(self, scene: Scene) -> str:
        """Marks count by their content, since a GIS touches the file that it displays."""
        marks = []
        if self._marks:
            with open_raster(scene.image) as image:
                marks = [(mark.shape.wkb_hex, mark.class_index) for mark in self.list_marks(image)]
        paths = [file for path in self._find_priors(scene) for file in list_vector_files(path)]
        return compute_fingerprint(marks, paths)
