"""Validation of a data set's files, which collects all errors in one pass."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import AggregateError, InputError
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import IGNORE, UNKNOWN, format_codes
from mmseg_diff.geo.raster.io import read_bands
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.raster.windows import iterate_blocks, list_region_blocks
from mmseg_diff.geo.scene import SceneReader, limit_block_cache
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.raster_legend import MAX_UNKNOWN_FRACTION
from mmseg_diff.geo.survey.sampling import sample_evenly_spaced_items


@dataclass
class AuditResult:
    """Problems stop a run and notes do not. ``pixels`` counts the labels that were read."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pixels: np.ndarray = field(default_factory=lambda: np.zeros(256, np.int64))

    def add(self, other: "AuditResult") -> None:
        self.problems += other.problems
        self.notes += other.notes
        self.pixels += other.pixels

    def run_check(self, check: Callable[[], object]) -> None:
        try:
            check()
        except InputError as error:
            self.problems.append(str(error))

    def raise_problems(self) -> None:
        if problems := list(dict.fromkeys(self.problems)):
            heading = f"The data has {len(problems)} problems:" if len(problems) > 1 else ""
            raise AggregateError(heading, problems)


def audit_scenes(scenes: Sequence[Scene], inputs: InputSpec, thorough: bool = False) -> AuditResult:
    """Check scenes against a model's bands and, unless it is None, a legend.

    By default, read the header and last pixel of each file, and sample the labels of 64 scenes.
    With ``thorough``, read every pixel.
    """
    sampled_scenes = set(sample_evenly_spaced_items(scenes, 64))

    def audit_scene(scene: Scene) -> AuditResult:
        result = AuditResult()
        result.run_check(
            lambda: _audit_scene_files(scene, inputs, result, thorough, scene in sampled_scenes)
        )
        return result

    total = AuditResult()
    with limit_block_cache(), ThreadPoolExecutor(4) as pool:
        for scene_result in pool.map(audit_scene, scenes):
            total.add(scene_result)
    return total


@limit_block_cache()
def require_two_classes(scenes: Sequence[Scene], inputs: InputSpec) -> None:
    """Raise an InputError if the training labels contain fewer than two classes."""
    class_indices: set[int] = set()
    for scene in scenes:
        reader = SceneReader(scene, inputs.bands, inputs.legend)
        for window in list_region_blocks(reader.region):
            class_indices |= set(np.unique(reader.labels.read(window)).tolist()) - {IGNORE, UNKNOWN}
            if len(class_indices) > 1:
                return
    description = (
        f"only {inputs.legend.classes[class_indices.pop()]!r}"
        if class_indices and inputs.legend
        else "no class"
    )
    raise InputError(
        f"The training labels, such as {scenes[0].label}, hold {description}. Check "
        "legend.values against them and, for polygons, that their CRS matches their coordinates."
    )


def _audit_scene_files(
    scene: Scene, inputs: InputSpec, result: AuditResult, thorough: bool, is_sampled: bool
) -> None:
    """Check the image, DSM and labels independently, so that one error does not mask another."""
    reader = SceneReader(scene, inputs.bands, inputs.legend)
    result.notes += reader.image.notes
    result.run_check(lambda: _audit_image(reader, thorough))
    if reader.reads_dsm:
        result.run_check(lambda: _audit_dsm(reader, result, thorough))
    if inputs.legend:
        result.run_check(lambda: _audit_labels(reader, result, thorough, is_sampled))


def _check_readable(raster: DatasetReader, thorough: bool) -> None:
    last_pixel = Window(raster.width - 1, raster.height - 1, 1, 1)
    for window in iterate_blocks(raster.shape) if thorough else [last_pixel]:
        read_bands(raster, window=window)


def _audit_image(reader: SceneReader, thorough: bool) -> None:
    _check_readable(reader.image.raster, thorough)
    reader.image.check_range(reader.bands)
    measure_magnification(reader.image.raster, reader.bands.pixel_metres)


def _audit_dsm(reader: SceneReader, result: AuditResult, thorough: bool) -> None:
    if reader.dsm.alignment.is_direct:  # A DSM on another grid may be far larger than the image.
        _check_readable(reader.dsm.raster, thorough)
    reader.dsm.check_range(reader.bands)
    result.notes += reader.dsm.list_coverage_notes()


def _audit_labels(
    reader: SceneReader, result: AuditResult, thorough: bool, is_sampled: bool
) -> None:
    labels, windows = reader.labels, list_region_blocks(reader.region)
    if not thorough:
        windows = (
            [*sample_evenly_spaced_items(windows[:-1], 3), windows[-1]]
            if is_sampled
            else windows[-1:]
        )
    for window in windows:
        result.pixels += np.bincount(labels.read(window).ravel(), minlength=256)
    result.notes += labels.list_notes()
    if result.pixels[UNKNOWN]:
        unknown_fraction = result.pixels[UNKNOWN] / (result.pixels.sum() - result.pixels[IGNORE])
        codes = format_codes([code for code, _ in labels.count_unknown_codes().most_common(5)])
        message = (
            f"{reader.scene.label}: {unknown_fraction:.2%} of the labels are no class ({codes})."
        )
        if unknown_fraction > MAX_UNKNOWN_FRACTION:
            result.problems.append(f"{message} Add them to legend.classes or legend.ignore.")
        else:
            result.notes.append(f"{message} They are ignored.")
