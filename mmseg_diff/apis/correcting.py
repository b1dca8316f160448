"""Correcting one scene's map interactively."""

import logging
from dataclasses import replace
from pathlib import Path
from tempfile import gettempdir
from typing import Any, NamedTuple, Self

import numpy as np
from rasterio.crs import CRS
from rasterio.windows import Window, union

from mmseg_diff.errors import InputError
from mmseg_diff.files import PathLike, check_outputs
from mmseg_diff.geo.labels.marks import convert_to_marks, describe_classes
from mmseg_diff.geo.raster.align import format_extent
from mmseg_diff.geo.raster.georeference import Georeference
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.sources import compute_fingerprint, list_source_files
from mmseg_diff.geo.raster.urls import parse_path
from mmseg_diff.geo.raster.windows import get_full_window
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.writers.sidecars import is_disposable_sidecar, list_sidecar_paths
from mmseg_diff.imports import import_extra
from mmseg_diff.mapping.guidance_files import GuidanceFiles
from mmseg_diff.mapping.guided_scene import GuidedScene
from mmseg_diff.mapping.model_setup import Model, set_up_model
from mmseg_diff.mapping.outputs import ClassMap, MappedScene
from mmseg_diff.mapping.stream import build_height_tags, compute_classes, open_scene, write_outputs
from mmseg_diff.tiling.rescale import shift_slice

logger = logging.getLogger(__name__)


class MapUpdate(NamedTuple):
    """The window of the map outside which nothing changed, and its new (h, w) class indices."""

    window: Window
    classes: np.ndarray


class MapSession:
    """Maps an image once, and then answers each correction without running the model again.

    The result equals that of ``predict`` with the same marks. Use it from one thread at a time.

    Args:
        directory: Holds a temporary file until :meth:`close`. The default is the system's.
        options: The options of ``predict`` for the model and the heights, such as ``flips``.

    Attributes:
        classes: The class names, by index.
        crs, transform: The image's, as in rasterio.
    """

    def __init__(
        self,
        model: Model,
        image: PathLike,
        dsm: PathLike | None = None,
        *,
        prior: PathLike | None = None,
        directory: PathLike | None = None,
        **options: Any,
    ) -> None:
        self._shapely = import_extra("shapely", "vector")
        self._setup = setup = set_up_model(model, dsm, **options)
        image = parse_path(image)
        scene = Scene(image.stem, image)
        if setup.heights:
            scene = setup.heights.build_scene(scene.name, scene.image, 1)
        scene = replace(scene, band_indexes=setup.band_indexes)
        guidance = GuidanceFiles(Path(prior) if prior else None, None, setup.legend)
        guidance.check_overlap([scene])
        self._inputs = [*setup.model_paths, *scene.paths, *guidance.list_paths()]
        self._reader = reader = open_scene(scene, setup.bands, logger.warning)
        raster = reader.image.raster
        self.classes, self.crs, self.transform = setup.legend.classes, raster.crs, raster.transform
        self._reference = Georeference(raster)
        prior_reader = guidance.open_prior(scene, raster, logger.warning)
        self._scene = GuidedScene(
            setup.predictor, reader, Path(directory or gettempdir()), prior_reader
        )
        self._mark_counts: list[int] = []

    def correct(self, geometry: Any, class_name: str | int, crs: Any = None) -> MapUpdate:
        """Give a class to the pixels under ``geometry``, and spread it to the object there.

        Args:
            geometry: An (x, y) point, a shapely geometry or a GeoJSON geometry.
            class_name: A name, or a code of the training labels.
            crs: The CRS of ``geometry``, if it is not the image's.
        """
        legend = self._setup.legend
        if (class_index := legend.decode_attribute(class_name)) >= len(legend.classes):
            raise InputError(f"{class_name!r} is not a class. Use {describe_classes(legend)}.")
        try:
            is_point = isinstance(geometry, tuple | list | np.ndarray)
            shapely = self._shapely
            shape = shapely.Point(geometry) if is_point else shapely.geometry.shape(geometry)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"{geometry!r:.80} is not an (x, y) point, or a shapely or GeoJSON geometry."
            ) from error
        source_crs, reference = crs and CRS.from_user_input(crs), self._reference
        if not (marks := convert_to_marks(shape, class_index, source_crs, reference)):
            bounds = format_extent(shape.bounds, source_crs or reference.crs)
            extent = format_extent(reference.compute_extent_boxes()[0], reference.crs)
            raise InputError(
                f"The mark ({bounds}) lies outside {reference.name} ({extent}). Give it in the "
                "image's coordinates, or pass its crs."
            )
        self._mark_counts.append(len(marks))
        window = union([self._scene.add_mark(mark) for mark in marks])
        return MapUpdate(window, self.read(window))

    def undo(self) -> MapUpdate:
        """Remove the last correction."""
        if not self._mark_counts:
            raise InputError("There is no correction to undo.")
        window = union([self._scene.remove_last_mark() for _ in range(self._mark_counts.pop())])
        return MapUpdate(window, self.read(window))

    def read(self, window: Window | None = None) -> np.ndarray:
        """Return the (h, w) class indices of the map or of a window, with 255 as nodata."""
        full_window = get_full_window(self._scene.shape)
        window = (window or full_window).intersection(full_window).round()
        classes = np.empty((window.height, window.width), np.uint8)
        for block in self._scene.iterate_blocks(window):
            rows = shift_slice(block.rows, -window.row_off)
            classes[rows, shift_slice(block.columns, -window.col_off)] = compute_classes(block)[0]
        return classes

    def save(self, path: PathLike, overwrite: bool = False, codes: bool = False) -> Path:
        """Write the map as ``predict`` does, to a .tif or .png file."""
        output, setup = ClassMap(Path(path), codes=codes), self._setup
        if not output.is_file_path():
            raise InputError(f"{path} is not the name of a map. End it in .tif or .png.")
        check_outputs(
            [output.path, *list_sidecar_paths(output.path)],
            list_source_files(self._inputs),
            overwrite,
            lambda file: file != output.path and is_disposable_sidecar(file, setup.legend),
        )
        signature, tags = (
            compute_fingerprint("session", self._inputs),
            build_height_tags(self._reader),
        )
        with open_raster(self._reader.scene.image) as image:
            scene = MappedScene(image, setup.bands, setup.legend, output.path, tags, signature)
            write_outputs(self._scene.iterate_blocks(), scene, [output])
        return output.path

    def close(self) -> None:
        self._scene.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
