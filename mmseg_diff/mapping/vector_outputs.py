"""The outputs that are polygons. Each is traced from a whole raster, so no window cuts it."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, override

import numpy as np
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioIOError
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.prior import GAP
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.outlines.options import OutlineOptions, TraceSettings
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.writers.polygons import (
    convert_area_to_pixels,
    write_polygons,
    write_raster_polygons,
)
from mmseg_diff.geo.writers.rasters import create_scratch_raster
from mmseg_diff.geo.writers.vector_formats import is_vector_file_path, list_side_files
from mmseg_diff.mapping.outputs import Block, LayerWriter, MappedScene, Output, mask_nodata

_NO_CHANGE = IGNORE << 8 | IGNORE
_MIN_CHANGE_PIXELS = 25  # On the model's grid.


@dataclass(frozen=True)
class _VectorOutput(Output):
    """Writes its layers to a temporary raster of ``PROFILE``, and then the polygons."""

    SUFFIXES = (".gpkg",)
    PROFILE: ClassVar[dict[str, Any]]

    options: OutlineOptions = field(default_factory=OutlineOptions)

    @override
    def is_file_path(self) -> bool:
        return is_vector_file_path(self.path)

    @override
    def list_paths(self) -> list[Path]:
        return [self.path, *list_side_files(self.path)]

    @override
    def get_signature(self, scene_signature: str) -> str:
        digest = hashlib.sha256(ascii(self.options).encode()).hexdigest()
        return f"{super().get_signature(scene_signature)}-{digest[:8]}"

    @override
    @contextmanager
    def open(self, scene: MappedScene) -> Iterator[LayerWriter]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory("", ".partial-", self.path.parent.absolute()) as directory:
            path = Path(directory, "layer")
            with create_scratch_raster(path, scene.image, count=1, **self.PROFILE) as raster:

                def write_layer(window: Window, layer: np.ndarray) -> None:
                    try:
                        raster.write(layer, window=window)
                    except (RasterioIOError, CPLE_BaseError) as error:
                        reason = (
                            f"could not be written ({error}). Check that its disk has free space."
                        )
                        raise FileError(self.path, reason) from error

                yield write_layer
            self._write_polygons(scene, Path(raster.name))

    @abstractmethod
    def _write_polygons(self, scene: MappedScene, raster_path: Path) -> None: ...


class Polygons(_VectorOutput):
    """The regions of the class map, which must be published first. The layer is the confidence."""

    PROFILE = {"dtype": "float32", "nodata": np.nan, "nbits": 16}

    @override
    def compute_layer(self, block: Block, classes: np.ndarray) -> np.ndarray:
        return mask_nodata(block.probabilities.amax(0, keepdim=True), classes)

    @override
    def _write_polygons(self, scene: MappedScene, raster_path: Path) -> None:
        signature = self.get_signature(scene.signature)
        write_polygons(
            scene.map_path, self.path, scene.legend, signature, self.options, raster_path
        )


class Changes(_VectorOutput):
    """Where the map differs from the prior. The layer packs the old and the new class."""

    NAME_SUFFIX = "_changes"
    PROFILE = {"dtype": "uint16", "nodata": _NO_CHANGE, "compress": "deflate", "zlevel": 1}

    @override
    def compute_layer(self, block: Block, classes: np.ndarray) -> np.ndarray:
        layer = np.full(classes.shape, _NO_CHANGE, np.uint16)
        if (previous := getattr(block, "changed_from", None)) is not None:
            is_changed = (previous != IGNORE) & (previous != classes) & (classes != IGNORE)
            np.copyto(layer, previous.astype(np.uint16) << 8 | classes, where=is_changed)
        return layer

    @override
    def _write_polygons(self, scene: MappedScene, raster_path: Path) -> None:
        names = np.array([*scene.legend.classes, *[""] * GAP], object)
        magnification = measure_magnification(scene.image, scene.bands.pixel_metres) or (1, 1)
        min_pixels = convert_area_to_pixels(scene.image, self.options.min_area)
        selected, indices = (
            self.options.get_class_indices(scene.legend)[0],
            range(len(scene.legend.classes)),
        )
        pairs = product([*indices, GAP], indices)
        settings = TraceSettings(
            _NO_CHANGE,
            simplify=self.options.outlines == "simple",
            min_pixels=max(min_pixels, _MIN_CHANGE_PIXELS / np.prod(magnification)),
            selected_values=[
                old << 8 | new for old, new in pairs if old in selected or new in selected
            ],
        )

        def build_fields(values: np.ndarray) -> dict[str, np.ndarray]:
            return {"from": names[values >> 8], "to": names[values & 255]}

        signature = self.get_signature(scene.signature)
        write_raster_polygons(raster_path, self.path, settings, build_fields, signature)
