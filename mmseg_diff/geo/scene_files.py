"""The files that make up a scene."""

from dataclasses import dataclass
from pathlib import Path

from rasterio.windows import Window


@dataclass(frozen=True)
class Scene:
    """The paths of an image, its DSM and its label.

    Attributes:
        name: Unique in its data set. It is the outputs' relative path and may contain directories.
        region: The part of the image that is in use, where blocks are held out.
        same_grid: The files match pixel for pixel, regardless of their georeference.
        shared_label, shared_dsm: Other scenes use the same polygon file or DSM.
        dtm: A terrain model to subtract from an absolute DSM.
        labelled_area: Polygons outside which the scene is unlabelled.
        pseudo_label: A teacher's class indices on the image's grid.
        without_height: The scene is meant to have no DSM.
        band_indexes: The image's band number, from 1, of each of the model's optical bands.
    """

    name: str
    image: Path
    dsm: Path | None = None
    label: Path | None = None
    region: Window | None = None
    same_grid: bool = False
    shared_label: bool = False
    shared_dsm: bool = False
    dtm: Path | None = None
    labelled_area: Path | None = None
    pseudo_label: Path | None = None
    without_height: bool = False
    band_indexes: tuple[int, ...] | None = None

    @property
    def paths(self) -> list[Path]:
        paths = (self.image, self.dsm, self.label, self.dtm, self.labelled_area)
        return [path for path in paths if path]
