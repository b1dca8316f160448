"""Detection of validation ground that is also training ground."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from rasterio.warp import transform as transform_points
from rasterio.windows import Window, intersect

from mmseg_diff.errors import InputError
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.align import compute_bounds
from mmseg_diff.geo.raster.windows import get_sample_windows
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.footprints import Footprint, FootprintIndex, read_footprint

# The fractions of a scene that must be shared, and that must be labelled in both scenes.
_MIN_SHARED_FRACTION, _MIN_LABELLED_FRACTION = 0.01, 0.001
_MIN_CORRELATION, _MIN_LABEL_AGREEMENT = 0.6, 0.9
_MAX_SCENES_PER_GRID = 4
# Below this, equal files without a georeference are patches, which a data set may well repeat.
_MIN_COPY_SIDE = 64
_MAX_REPORTED_LEAKS = 10


@dataclass(frozen=True)
class Leak:
    """``scene`` shares ground with ``other``. Unless ``is_certain``, the evidence is ambiguous."""

    scene: Scene
    other: Scene
    relation: str
    is_certain: bool = True


class LeakDetector:
    """Finds the scenes among ``scenes`` whose labelled ground another scene shares."""

    def __init__(self, scenes: Sequence[Scene], inputs: InputSpec) -> None:
        self._bands, self._legend = replace(inputs.bands, height=None), inputs.legend
        self._scenes_by_size: dict[int, list[Scene]] = defaultdict(list)
        scenes_by_grid = defaultdict(list)
        for scene in scenes:
            with suppress(OSError):  # The audit reports unreadable files.
                self._scenes_by_size[scene.image.stat().st_size].append(scene)
                scenes_by_grid[read_footprint(scene.image), scene.region].append(scene)
        self._index = FootprintIndex((group, *grid) for grid, group in scenes_by_grid.items())
        self._group_by_digest = cache(self._group_scenes)

    def iterate_leaks(self, scene: Scene) -> Iterator[Leak]:
        with suppress(InputError, OSError):
            yield from self._iterate_copies(scene)
            if footprint := read_footprint(scene.image):
                for group, coverage in self._index.query(footprint, scene.region):
                    others = [other for other in group[:_MAX_SCENES_PER_GRID] if other != scene]
                    if coverage >= _MIN_SHARED_FRACTION:
                        yield from filter(None, (self._compare(scene, other) for other in others))

    def _group_scenes(self, size: int) -> dict[bytes, list[Scene]]:
        groups = defaultdict(list)
        for scene in self._scenes_by_size.get(size, ()):
            groups[_compute_sample_digest(scene.image)].append(scene)
        return groups

    def _iterate_copies(self, scene: Scene) -> Iterator[Leak]:
        groups = self._group_by_digest(scene.image.stat().st_size)
        for other in groups.get(_compute_sample_digest(scene.image), ()):
            if other is scene or (
                scene.region and other.region and not intersect(scene.region, other.region)
            ):
                continue
            if scene.image.samefile(other.image):
                yield Leak(scene, other, "is the same file as")
                continue
            reader, other_reader = self._open(scene), self._open(other)
            pixels, footprint = reader.image.sample_pixels(), read_footprint(scene.image)
            if not pixels.size or not np.ptp(pixels, axis=1).any():
                return  # Blank tiles are equal wherever they are.
            if footprint == read_footprint(other.image) and np.array_equal(
                pixels, other_reader.image.sample_pixels()
            ):
                is_patch = not footprint and max(reader.image.raster.shape) < _MIN_COPY_SIDE
                yield Leak(scene, other, "is a copy of", not is_patch)

    def _open(self, scene: Scene) -> SceneReader:
        return SceneReader(scene, self._bands, self._legend)

    def _compare(self, scene: Scene, other: Scene) -> Leak | None:
        grid, other_grid = read_footprint(scene.image), read_footprint(other.image)
        if not (grid and other_grid):
            return None
        reader = self._open(scene)
        samples, area = _sample_shared_ground(reader, grid, self._open(other), other_grid)
        fraction = area / (reader.region.height * reader.region.width)
        if not samples.size or fraction < _MIN_LABELLED_FRACTION:
            return None
        relation = f"shares {area:,.0f} labelled px of ground with"
        # Exporters give all tiles one placeholder origin, so the pixels must confirm an equal one.
        if grid.crs and other_grid.crs and grid.transform * (0, 0) != other_grid.transform * (0, 0):
            return Leak(scene, other, relation)
        brightness, labels = samples[:2], samples[2:]
        if brightness.std(1).all() and np.corrcoef(brightness)[0, 1] > _MIN_CORRELATION:
            return Leak(scene, other, relation)
        if labels[0].std() and np.mean(labels[0] == labels[1]) > _MIN_LABEL_AGREEMENT:
            return Leak(
                scene, other, "has the extent and the labels, but not the pixels, of", False
            )
        return None


def _compute_sample_digest(path: Path) -> bytes:
    """Hash the start, middle and end of a file. Pixels confirm a match."""
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        for offset in (0, size // 2, max(size - 4096, 0)):
            file.seek(offset)
            digest.update(file.read(4096))
    return digest.digest()


def _sample_shared_ground(
    reader: SceneReader, grid: Footprint, other: SceneReader, other_grid: Footprint
) -> tuple[np.ndarray, float]:
    """Sample the pixels of ``reader`` that are valid and labelled in both scenes.

    Returns:
        Their (4, n) values, which are both brightnesses and both labels, and their estimated count.
    """
    west, south, east, north = other_grid.get_bounds(other.region, grid.crs) or (0, 0, 0, 0)
    box = compute_bounds(~grid.transform, Window(west, south, east - west, north - south))
    left, top = math.floor(box[0]), math.floor(box[1])
    overlap = Window(left, top, math.ceil(box[2]) - left, math.ceil(box[3]) - top)
    samples, sampled_count = [np.empty((4, 0))], 0
    if not intersect(overlap, reader.region):
        return samples[0], 0
    overlap = overlap.intersection(reader.region)
    for sample in get_sample_windows((overlap.height, overlap.width)):
        top, left = overlap.row_off + sample.row_off, overlap.col_off + sample.col_off
        window = Window(left, top, sample.width, sample.height)
        rows, columns = np.mgrid[window.toslices()].reshape(2, -1) + 0.5
        xs, ys = grid.transform * (columns, rows)
        if grid.crs and other_grid.crs and grid.crs != other_grid.crs:
            xs, ys = np.array(transform_points(grid.crs, other_grid.crs, xs, ys))
        columns, rows = np.floor(~other_grid.transform * (xs, ys)).astype(int)
        (top, bottom), (left, right) = other.region.toranges()
        is_inside = (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)
        sampled_count += is_inside.size
        if not is_inside.any():
            continue
        rows, columns = rows[is_inside], columns[is_inside]
        top, left = int(rows.min()), int(columns.min())
        other_window = Window(left, top, int(columns.max()) + 1 - left, int(rows.max()) + 1 - top)
        values = _read_brightness_and_labels(reader, window).reshape(2, -1)[:, is_inside]
        other_values = _read_brightness_and_labels(other, other_window)
        other_values = other_values[:, rows - top, columns - left]
        pairs = np.stack([values, other_values], 1).reshape(4, -1)
        samples.append(pairs[:, np.isfinite(pairs).all(0) & (pairs[2:] != IGNORE).all(0)])
    shared = np.hstack(samples)
    return shared, shared.shape[1] / sampled_count * overlap.height * overlap.width


def _read_brightness_and_labels(reader: SceneReader, window: Window) -> np.ndarray:
    return np.stack([reader.image.read(window).mean(0), reader.labels.read(window)])


def describe_leaks(
    train_scenes: Sequence[Scene], scenes: Sequence[Scene], inputs: InputSpec
) -> tuple[list[str], list[str]]:
    """Return the problems and the notes on ``scenes`` whose ground is in ``train_scenes``."""
    detector = LeakDetector(train_scenes, inputs)
    problems: list[str] = []
    notes: list[str] = []
    for scene in scenes:
        for leak in detector.iterate_leaks(scene):
            text = f"{scene.image} is scored, but {leak.relation} {leak.other.image}, which trains."
            if leak.is_certain:
                problems.append(
                    f"{text} Validation ground that is also training ground inflates the scores. "
                    "Remove one of the two or, without a val directory, run init again."
                )
                break
            notes = notes or [f"{text} If they show the same ground, the scores are inflated."]
        if len(problems) == _MAX_REPORTED_LEAKS:
            break
    return problems, notes
