"""Mapping files and directories with a trained model."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_gather_object, get_dist_info

from mmseg_diff.engine.distributed import start_cpu_group
from mmseg_diff.errors import AggregateError, InputError
from mmseg_diff.evaluation.uncertainty import MEASURES
from mmseg_diff.files import PathLike
from mmseg_diff.geo.outlines.options import OutlineOptions
from mmseg_diff.imports import import_extra
from mmseg_diff.mapping.area import compute_area_fingerprint
from mmseg_diff.mapping.arrays import open_array_files
from mmseg_diff.mapping.guidance_files import GuidanceFiles
from mmseg_diff.mapping.mapper import Mapper
from mmseg_diff.mapping.model_setup import Model, load_trained_model, set_up_model
from mmseg_diff.mapping.outputs import (
    ClassMap,
    Output,
    Preview,
    Probabilities,
    Uncertainty,
)
from mmseg_diff.mapping.plan import Job, group_jobs, plan_jobs
from mmseg_diff.mapping.results import JobResult
from mmseg_diff.mapping.vector_outputs import Changes, Polygons

logger = logging.getLogger(__name__)

load_model = load_trained_model


@dataclass
class MapReport:
    """The results of all ranks. Areas include the maps that were already finished.

    Attributes:
        pixels, square_metres: Totals by class. The areas are NaN if a scene has no valid CRS.
        without_height: By the path of each image that lacks some, the fraction with no height.
        pixels_without_height: The total of those.
    """

    classes: Sequence[str]
    pixels: np.ndarray
    square_metres: np.ndarray
    written: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    errors: dict[Path, InputError] = field(default_factory=dict)
    without_height: dict[Path, float] = field(default_factory=dict)
    pixels_without_height: int = 0

    @property
    def failed(self) -> dict[Path, str]:
        """The message of each error, by the path of its image."""
        return {path: str(error) for path, error in self.errors.items()}


class MappingError(AggregateError):
    """Some scenes failed. The others are mapped, and ``report`` lists them."""

    def __init__(self, report: MapReport) -> None:
        total = len(report.errors) + len(report.written) + len(report.skipped)
        heading = f"{len(report.errors)} of {total} scenes failed:" if total > 1 else ""
        super().__init__(heading, report.errors.values())
        self.report = report


def predict(
    model: Model,
    images: PathLike | Sequence[PathLike] | np.ndarray,
    out: PathLike | None = None,
    dsm: PathLike | np.ndarray | None = None,
    *,
    dtm: PathLike | np.ndarray | None = None,
    area: PathLike | None = None,
    bands: Sequence[int] | None = None,
    prior: PathLike | None = None,
    corrections: PathLike | None = None,
    changes: PathLike | None = None,
    probabilities: PathLike | None = None,
    uncertainty: PathLike | None = None,
    vector: PathLike | None = None,
    preview: PathLike | None = None,
    png: bool = False,
    codes: bool = False,
    outlines: str = "simple",
    min_area: float = 0,
    vector_classes: Sequence[str] = (),
    square: Sequence[str] = (),
    measure: str = "doubt",
    flips: bool = False,
    steps: int | None = None,
    samples: int = 1,
    height: str | None = None,
    dsm_scale: float | None = None,
    native_pixels: bool = False,
    batch_size: int | None = None,
    device: str | None = None,
    overwrite: bool = False,
    imports: Sequence[str] = (),
    progress: Callable[[float], None] = lambda fraction: None,
) -> Any:
    """Map images, each on its own grid. Under torchrun, the ranks share the scenes.

    Args:
        model: A ``model.pth``, or the result of :func:`load_model` or of mmseg's ``init_model``.
        images: Files, URLs, VRT mosaics and directories. Or one array of shape (H, W, bands) or
            (bands, H, W), in the band order and units of the training files.
        out, probabilities, uncertainty, vector, preview, changes: A directory, or a file. If
            ``out`` is a file or None, several images are joined into one map.
        dsm: One DSM for all images, or a directory of DSMs matched by name or else by extent. The
            default is the ``dsm`` directory beside each image's directory. The string ``"none"``
            maps from the image alone. An (H, W) array matches the image pixel for pixel.
        dtm: Terrain models to subtract from absolute DSMs, found as ``dsm`` is.
        area: A vector file of polygons, to which the outputs are cropped.
        bands: The image's band number, from 1, of each of the model's optical bands.
        prior: An old map to update: a raster or polygons, or a directory of them.
        corrections: A vector file of points, lines or polygons with a ``class`` attribute.
        png: Write the maps in an output directory as PNG files.
        codes: Write the class codes of the training labels in the map, instead of class indices.
        outlines, min_area, vector_classes, square: The fields of ``OutlineOptions``.
        measure: The kind of uncertainty: ``doubt``, ``margin`` or ``entropy``.
        flips, samples: Average over flipped inputs, and over ``samples`` noise samples.
        steps: Denoising steps, overriding the model's ``num_steps``.
        height: ``absolute`` or ``above_ground``, to state the kind of every DSM.
        dsm_scale: The factor from the DSMs' values to the model's heights.
        native_pixels: Do not resample the images to the pixel size of the training data.
        overwrite: Replace the outputs that exist when the call starts, but never an input.
        imports: Modules, by name or path, that register the model's custom components.
        progress: Is called with the completed fraction of this rank's pixels.

    Returns:
        A :class:`MapReport`. Without ``out``, the (H, W) array that the map would hold.

    Raises:
        MappingError: After all other scenes are mapped, if any could not be.
    """
    if measure not in MEASURES:
        raise InputError(f"There is no measure {measure!r}. Choose from {', '.join(MEASURES)}.")
    if changes and not prior:
        raise InputError("--changes compares the map with an old one. Pass that as --prior.")
    if vector or changes:
        import_extra("pyogrio", "vector")
    outline_options = OutlineOptions(outlines, min_area, vector_classes, square)
    with open_array_files() as files:
        setup = set_up_model(
            model,
            files.convert_heights(dsm, "dsm"),
            dtm=files.convert_heights(dtm, "dtm"),
            bands=bands,
            flips=flips,
            steps=steps,
            samples=samples,
            height=height,
            dsm_scale=dsm_scale,
            native_pixels=native_pixels,
            batch_size=batch_size,
            device=device,
            imports=imports,
        )
        legend, heights, area_path = setup.legend, setup.heights, Path(area) if area else None
        area_fingerprint = area_path and compute_area_fingerprint(area_path)
        outline_options.get_class_indices(legend)  # It raises for an unknown name.
        prior_path, corrections_path = (
            Path(path) if path else None for path in (prior, corrections)
        )
        guidance = GuidanceFiles(prior_path, corrections_path, legend)
        requests: list[tuple[PathLike | None, Callable[[Path], Output]]] = [
            (out or files.map_path, partial(ClassMap, png=png, codes=codes)),
            (probabilities, Probabilities),
            (uncertainty, partial(Uncertainty, measure=measure)),
            (preview, Preview),
            (vector, partial(Polygons, options=outline_options)),
            (changes, partial(Changes, options=outline_options)),
        ]
        jobs = plan_jobs(
            files.convert_images(images, setup),
            heights,
            [build_output(Path(path)) for path, build_output in requests if path],
            protected=[
                *setup.model_paths,
                *filter(None, [area_path]),
                *setup.height_paths,
                *guidance.list_paths(),
            ],
            overwrite=overwrite,
            band_indexes=setup.band_indexes,
            area_path=area_path,
        )
        guidance.check_overlap([scene for job in jobs for scene in job.list_scenes()])
        settings = [setup.compute_digest(), flips, samples, area_fingerprint]
        settings.append(heights and heights.without_height)
        mapper = Mapper(setup.predictor, setup.bands, legend, settings, guidance)
        if not out:
            (result,) = mapper.run([jobs], progress)
            if result.error:
                raise result.error
            return files.read_map()
        return _run_jobs(mapper, jobs, progress)


def _run_jobs(mapper: Mapper, jobs: Sequence[Job], progress: Callable[[float], None]) -> MapReport:
    # This is a barrier, so every rank has planned before any file is written.
    rank, world_size = _init_process_group()
    results = []
    for result in mapper.run(group_jobs(jobs)[rank::world_size], progress):
        results.append(result)
        if result.written:
            logger.info("Wrote %s", ", ".join(map(str, result.written)))
        elif result.error is None:
            logger.info("Skipped %s, which is finished", result.job.map_path)
    if world_size > 1:
        results = list(chain.from_iterable(all_gather_object(results)))
    positions = {job.map_path: position for position, job in enumerate(jobs)}
    results.sort(key=lambda result: positions[result.job.map_path])
    report = _build_report(mapper.legend.classes, results)
    if report.errors:
        raise MappingError(report)
    return report


def _init_process_group() -> tuple[int, int]:
    """Return the rank and the world size.

    Ranks synchronise only at the end, so one failure does not make torchrun stop the others.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return 0, 1
    if not torch.distributed.is_initialized():
        start_cpu_group("pytorch", timeout=timedelta(days=30))
    return get_dist_info()


def _build_report(classes: Sequence[str], results: Sequence[JobResult]) -> MapReport:
    report = MapReport(classes, np.zeros(len(classes), np.int64), np.zeros(len(classes)))
    for result in results:
        if result.error is not None:
            report.errors[result.job.scene.image] = result.error
        else:
            (report.written if result.written else report.skipped).append(result.job.map_path)
            report.pixels += result.areas[0]
            report.square_metres += result.areas[1]
            if fraction := result.height_gap_fraction:
                report.without_height[result.job.scene.image] = fraction
                report.pixels_without_height += round(fraction * sum(result.areas[0]))
    return report
