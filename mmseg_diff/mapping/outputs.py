"""The kinds of output file, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, override

import numpy as np
from PIL import ExifTags, Image
from rasterio.io import DatasetReader, DatasetWriter
from rasterio.windows import Window
from torch import Tensor

from mmseg_diff.errors import FileError
from mmseg_diff.evaluation.uncertainty import MEASURES
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.legend import IGNORE, Legend
from mmseg_diff.geo.writers import pictures
from mmseg_diff.geo.writers.class_encoding import build_class_encoding
from mmseg_diff.geo.writers.rasters import create_class_raster, create_float_raster
from mmseg_diff.geo.writers.signatures import build_signature_tags, format_signature
from mmseg_diff.geo.writers.vector_formats import VECTOR_FORMATS
from mmseg_diff.mapping.guided_scene import GuidedBlock
from mmseg_diff.tiling.stitch import StitchedBlock

type Block = StitchedBlock | GuidedBlock
type LayerWriter = Callable[[Window, np.ndarray], None]

_PREVIEW_SIDE = 1024
_FILE_SUFFIXES = {".tif", ".tiff", ".png", ".jpg", ".jpeg", ".vrt", ".jp2", *VECTOR_FORMATS}


@dataclass(frozen=True)
class MappedScene:
    """A scene's metadata for the outputs. ``tags`` are complete once its last block is written."""

    image: DatasetReader
    bands: Bands
    legend: Legend
    map_path: Path
    tags: dict[str, str]
    signature: str = ""


@dataclass(frozen=True)
class Output(ABC):
    """A file to write for a scene, or before planning also a directory of such files.

    Attributes:
        NAME_SUFFIX: What follows the scene's name, for a file in a directory.
        SUFFIXES: The allowed file extensions. The first is the default.
    """

    NAME_SUFFIX: ClassVar[str] = ""
    SUFFIXES: ClassVar[tuple[str, ...]] = (".tif", ".tiff")

    path: Path

    def get_file_name(self, scene_name: str) -> str:
        return f"{scene_name}{self.NAME_SUFFIX}{self.SUFFIXES[0]}"

    def is_file_path(self) -> bool:
        """Return whether ``path`` names a file, even a new one. Raise for a wrong extension."""
        suffix = self.path.suffix.lower()
        if self.path.is_dir() or not (suffix in _FILE_SUFFIXES or self.path.exists()):
            return False
        if suffix not in self.SUFFIXES:
            reason = f"has the wrong extension. End its name in {' or '.join(self.SUFFIXES)}."
            raise FileError(self.path, reason)
        return True

    def list_paths(self) -> list[Path]:
        return [self.path]

    def get_signature(self, scene_signature: str) -> str:
        """Return the signature that the file stores. It differs between the outputs of a scene."""
        return f"{scene_signature}-{type(self).__name__}"

    def compute_layer(self, block: Block, classes: np.ndarray) -> np.ndarray:
        """Return a block's (bands, h, w) values. ``classes`` is (1, h, w), with nodata ignored."""
        return classes

    @abstractmethod
    def open(self, scene: MappedScene) -> AbstractContextManager[LayerWriter]:
        """Yield a function for the writer thread, and publish the file if no error is raised."""

    @contextmanager
    def _write_layers(
        self, raster_context: AbstractContextManager[DatasetWriter], scene: MappedScene
    ) -> Iterator[LayerWriter]:
        with raster_context as raster:
            yield lambda window, layer: raster.write(layer, window=window)
            signature_tags = build_signature_tags(self.get_signature(scene.signature))
            raster.update_tags(**scene.tags, **signature_tags)


def mask_nodata(values: Tensor, classes: np.ndarray) -> np.ndarray:
    layer = values.clamp(0, 1).cpu().numpy()
    if (is_nodata := classes == IGNORE).any():
        np.copyto(layer, np.nan, where=is_nodata)
    return layer


@dataclass(frozen=True)
class ClassMap(Output):
    SUFFIXES = (".tif", ".tiff", ".png")

    png: bool = False
    codes: bool = False

    @override
    def get_file_name(self, scene_name: str) -> str:
        return f"{scene_name}.png" if self.png else super().get_file_name(scene_name)

    @override
    def get_signature(self, scene_signature: str) -> str:
        return super().get_signature(scene_signature) + "-codes" * self.codes

    @override
    @contextmanager
    def open(self, scene: MappedScene) -> Iterator[LayerWriter]:
        encoding = build_class_encoding(scene.legend, self.codes)
        raster = create_class_raster(self.path, scene.image, scene.legend, encoding)
        with self._write_layers(raster, scene) as write_layer:
            yield lambda window, classes: write_layer(window, encoding.encode_classes(classes))


class Probabilities(Output):
    NAME_SUFFIX = "_probabilities"

    @override
    def compute_layer(self, block: Block, classes: np.ndarray) -> np.ndarray:
        return mask_nodata(block.probabilities, classes)

    @override
    def open(self, scene: MappedScene) -> AbstractContextManager[LayerWriter]:
        names = list(scene.legend.classes)
        return self._write_layers(create_float_raster(self.path, scene.image, names), scene)


@dataclass(frozen=True)
class Uncertainty(Output):
    NAME_SUFFIX = "_uncertainty"

    measure: str = "doubt"

    @override
    def get_signature(self, scene_signature: str) -> str:
        return f"{super().get_signature(scene_signature)}-{self.measure}"

    @override
    def compute_layer(self, block: Block, classes: np.ndarray) -> np.ndarray:
        return mask_nodata(MEASURES[self.measure](block.probabilities)[None], classes)

    @override
    def open(self, scene: MappedScene) -> AbstractContextManager[LayerWriter]:
        return self._write_layers(
            create_float_raster(self.path, scene.image, [self.measure]), scene
        )


class Preview(Output):
    """The subsampled image and map, side by side."""

    NAME_SUFFIX, SUFFIXES = "_preview", (".png", ".jpg")

    @override
    def compute_layer(self, block: Block, classes: np.ndarray) -> np.ndarray:
        return np.concatenate([classes, block.pixels[:3].numpy()])

    @override
    @contextmanager
    def open(self, scene: MappedScene) -> Iterator[LayerWriter]:
        stride = pictures.get_subsampling_stride(scene.image.shape, _PREVIEW_SIDE)
        size = [-(-side // stride) for side in scene.image.shape]
        canvas, legend = (
            np.zeros((1 + min(scene.bands.optical, 3), *size), np.float32),
            scene.legend,
        )

        def paste_layer(window: Window, layer: np.ndarray) -> None:
            top, left = window.row_off, window.col_off
            layer = layer[: len(canvas), -top % stride :: stride, -left % stride :: stride]
            target = canvas[:, -(-top // stride) :, -(-left // stride) :]
            target[:, : layer.shape[1], : layer.shape[2]] = layer

        yield paste_layer
        classes = pictures.render_classes(canvas[0].astype(np.uint8), legend.palette)
        picture = pictures.join_horizontally([pictures.render_image(canvas[1:]), classes])
        exif = Image.Exif()
        exif[ExifTags.Base.ImageDescription] = format_signature(self.get_signature(scene.signature))
        pictures.save_picture(
            pictures.add_legend(picture, legend.classes, legend.palette), self.path, exif=exif
        )
