"""The choice of a holdout that has labels, leaves every class in training, and leaks no ground."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np

from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import IGNORE, UNKNOWN
from mmseg_diff.geo.raster.windows import iterate_blocks
from mmseg_diff.geo.scene import SceneReader, limit_block_cache
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.footprints import read_footprint
from mmseg_diff.geo.survey.holdout import (
    HOLDOUT_DIVISOR,
    SIDES,
    Block,
    Holdout,
    compute_region,
    get_default_block,
    shuffle_scenes,
)
from mmseg_diff.geo.survey.leakage import LeakDetector
from mmseg_diff.geo.survey.listing import normalise_name

_FRACTIONS = (1 / HOLDOUT_DIVISOR, 0.1, 0.35, 0.05)
_MIN_FRACTION, _MAX_FRACTION = 0.04, 0.6
# A larger image is not read for its nodata, which would take longer than all else in init.
_MAX_MASKED_VALUES = 1 << 28


@dataclass(frozen=True)
class _LabelProfile:
    """Where a scene's labels are.

    Attributes:
        counts: The number of labelled pixels in each row, and in each column.
        spans: For each class index, its (first, last) row and its (first, last) column.
    """

    counts: tuple[np.ndarray, np.ndarray]
    spans: dict[int, np.ndarray]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.counts[0]), len(self.counts[1])

    def accumulate_counts(self, side: str) -> np.ndarray:
        """Return the number of labelled pixels in the blocks of 1, 2, ... px along ``side``."""
        counts = self.counts[side in ("left", "right")]
        return (counts[::-1] if side in ("right", "bottom") else counts).cumsum()

    def list_training_classes(self, block: Block) -> set[int]:
        starts, stops = np.transpose(compute_region(self.shape, block, False).toranges())
        return {
            index
            for index, span in self.spans.items()
            if (span[:, 1] >= starts).all() and (span[:, 0] < stops).all()
        }


@limit_block_cache()
def _read_label_profile(scene: Scene, inputs: InputSpec, masks_nodata: bool) -> _LabelProfile:
    reader = SceneReader(scene, replace(inputs.bands, height=None), inputs.legend)
    height, width = shape = reader.image.raster.shape
    masks_nodata &= height * width * inputs.bands.optical <= _MAX_MASKED_VALUES
    counts = np.zeros(height, np.int64), np.zeros(width, np.int64)
    spans: dict[int, np.ndarray] = {}
    for window in iterate_blocks(shape, width=512):
        labels = reader.labels.read(window)
        labels[labels == UNKNOWN] = IGNORE
        if masks_nodata and labels.min() != IGNORE:
            labels[np.isnan(reader.image.read(window)[0])] = IGNORE
        for axis, positions in enumerate(window.toslices()):
            counts[axis][positions] += (labels != IGNORE).sum(1 - axis)
        for index in np.flatnonzero(np.bincount(labels.ravel())[:IGNORE]).tolist():
            mask, span = labels == index, spans.setdefault(index, np.array([[max(shape), 0]] * 2))
            for axis, offset in enumerate((window.row_off, window.col_off)):
                first, last = np.flatnonzero(mask.any(1 - axis))[[0, -1]] + offset
                span[axis] = min(span[axis, 0], first), max(span[axis, 1], last)
    return _LabelProfile(counts, spans)


class HoldoutChooser:
    """Chooses among whole ``scenes``, and reads only the labels that the choice depends on."""

    def __init__(self, scenes: Sequence[Scene], inputs: InputSpec) -> None:
        self._scenes = {normalise_name(scene.name): scene for scene in shuffle_scenes(scenes)}
        self._inputs, self._has_few_scenes = inputs, len(scenes) < HOLDOUT_DIVISOR
        self._detector = LeakDetector(scenes, inputs)
        self._get_profile = cache(
            lambda name: _read_label_profile(self._scenes[name], inputs, self._has_few_scenes)
        )
        self._names_by_class: dict[int, str] = {}

    def extend_holdout(self, previous: Holdout, known_names: set[str]) -> Holdout | None:
        """Return what is valid of ``previous``, with some of the scenes outside ``known_names``."""
        holdout = Holdout({name: b for name, b in previous.blocks.items() if name in self._scenes})
        if not self._is_valid(holdout):
            blocks, holdout = holdout.blocks, Holdout()
            for name, block in blocks.items():
                if not self._has_overlap(name):
                    self._try_block(holdout, name, block)
        self._fill_holdout(holdout, [name for name in self._scenes if name not in known_names])
        return holdout if holdout.blocks else None

    def choose_holdout(self) -> Holdout | None:
        """Return whole scenes, else blocks of single scenes, else one side of the whole area."""
        holdout, names = Holdout(), list(self._scenes)
        if self._has_few_scenes:
            default = Holdout({n: get_default_block(self._get_profile(n).shape) for n in names})
            if _MIN_FRACTION < self._measure_fraction(default) < _MAX_FRACTION and self._is_valid(
                default
            ):
                return default
        self._fill_holdout(holdout, names)
        if 2 * len(holdout.blocks) >= max(len(names) // HOLDOUT_DIVISOR, 1):
            return holdout
        if any(map(self._has_overlap, names)):
            if area_holdout := next(filter(self._is_valid, self._iterate_area_holdouts()), None):
                return area_holdout
        elif not holdout.blocks:
            self._add_blocks(holdout, names)
        return holdout if holdout.blocks else None

    def _fill_holdout(self, holdout: Holdout, names: Sequence[str]) -> None:
        if self._has_few_scenes:
            return self._add_blocks(holdout, [n for n in names if not self._has_overlap(n)])
        count = sum(1 / HOLDOUT_DIVISOR if block else 1 for block in holdout.blocks.values())
        for name in names:
            if count >= len(self._scenes) // HOLDOUT_DIVISOR:
                break
            count += not self._has_overlap(name) and self._try_block(holdout, name, None)
        return None

    def _add_blocks(self, holdout: Holdout, names: Sequence[str]) -> None:
        """Hold out a block with about a fifth of the labels of each scene that allows it."""
        for name in names:
            profile = self._get_profile(name)
            sides = SIDES if profile.shape[1] >= profile.shape[0] else (*SIDES[2:], *SIDES[:2])
            for fraction, side in product(_FRACTIONS, sides):
                counts = profile.accumulate_counts(side)
                size = int(counts.searchsorted(fraction * counts[-1])) + 1
                if size < len(counts) and self._try_block(holdout, name, (side, size)):
                    break

    def _try_block(self, holdout: Holdout, name: str, block: Block | None) -> bool:
        """Add a block to ``holdout`` if it has labels, and training keeps all of its classes."""
        holdout.blocks[name] = block
        if not (self._count_labels(name, block) and self._trains_classes(holdout, name)):
            del holdout.blocks[name]
        return name in holdout.blocks

    def _count_labels(self, name: str, block: Block | None) -> int:
        counts = self._get_profile(name).accumulate_counts(block[0] if block else "top")
        return int(counts[: block[1] if block else None][-1])

    def _measure_fraction(self, holdout: Holdout) -> float:
        total = sum(self._count_labels(name, None) for name in self._scenes)
        return sum(self._count_labels(*item) for item in holdout.blocks.items()) / max(total, 1)

    def _trains_classes(self, holdout: Holdout, name: str) -> bool:
        """Whether each class of the scene ``name`` occurs outside ``holdout``."""

        def trains_class(other_name: str, index: int) -> bool:
            if other_name not in holdout.blocks:
                return index in self._get_profile(other_name).spans
            block = holdout.blocks[other_name]
            profile = self._get_profile(other_name)
            return block is not None and index in profile.list_training_classes(block)

        for index in self._get_profile(name).spans:
            if not trains_class(self._names_by_class.get(index, name), index):
                matches = (other for other in reversed(self._scenes) if trains_class(other, index))
                if (match := next(matches, None)) is None:
                    return False
                self._names_by_class[index] = match
        return True

    def _has_overlap(self, name: str) -> bool:
        return any(leak.is_certain for leak in self._detector.iterate_leaks(self._scenes[name]))

    def _is_valid(self, holdout: Holdout) -> bool:
        if not any(self._count_labels(*item) for item in holdout.blocks.items()) or not all(
            self._trains_classes(holdout, name) for name in holdout.blocks
        ):
            return False
        scenes = list(self._scenes.values())
        detector = LeakDetector(holdout.select_scenes(scenes, "train"), self._inputs)
        val_scenes = holdout.select_scenes(scenes, "val")
        return not any(leak.is_certain for s in val_scenes for leak in detector.iterate_leaks(s))

    def _iterate_area_holdouts(self) -> Iterator[Holdout]:
        """Yield holdouts of all the ground beyond one line, for scenes that overlap."""
        grids = {n: grid for n, s in self._scenes.items() if (grid := read_footprint(s.image))}
        crs = next((grid.crs for grid in grids.values()), "")
        boxes = {name: box for name, grid in grids.items() if (box := grid.get_bounds(None, crs))}
        for fraction, side in product(_FRACTIONS, SIDES) if boxes else ():
            axis = int(side in ("left", "right"))
            # Each scene's interval on an axis that starts at ``side`` and points inwards.
            intervals = np.array(list(boxes.values()))[:, 1 - axis :: 2]
            intervals = -intervals[:, ::-1] if side in ("right", "top") else intervals
            boundary = np.quantile(np.linspace(intervals[:, 0], intervals[:, 1], 101), fraction)
            holdout = Holdout()
            for name, (start, stop) in zip(boxes, intervals, strict=True):
                length = grids[name].shape[axis]
                if (size := round((boundary - start) / (stop - start) * length)) > 0:
                    holdout.blocks[name] = (side, size) if size < length else None
            yield holdout
