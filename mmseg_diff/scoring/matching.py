"""Matching of the map's classes to the reference's: by name, colour or value, and never by order.

Each side is first decoded with its own legend, so the pixel counts can verify a match.
"""

import logging
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from mmseg_diff.errors import FileError
from mmseg_diff.geo.legend import IGNORE, UNKNOWN, Legend, fold_name
from mmseg_diff.geo.palette import Colour
from mmseg_diff.geo.survey.class_attribute import find_background
from mmseg_diff.geo.survey.legend import MAX_UNKNOWN_FRACTION
from mmseg_diff.scoring.layers import ClassLayer

logger = logging.getLogger(__name__)

# The names that the label survey gives to classes that have no table.
_GENERATED_NAME = re.compile(r"class -?\d+|#[0-9a-f]{6}|foreground")
_REMEDY = (
    "Name the reference's codes with --classes TABLE.csv, or the map's with --map-classes "
    "TABLE.csv, so that equal classes have equal names."
)
# Gains in Cohen's kappa from pairing the classes differently.
_SUSPECT_GAIN, _REFUSED_GAIN = 0.05, 0.25


@dataclass(frozen=True)
class ClassMatch:
    """The scored classes, and two 256-entry tables from each side's class indices to theirs."""

    classes: list[str]
    palette: list[Colour]
    map_table: np.ndarray
    reference_table: np.ndarray

    def build_confusion(self, counts: np.ndarray) -> np.ndarray:
        """Convert ``SceneCounts.counts`` to a confusion matrix of the scored classes."""
        indices = np.arange(len(self.classes))[:, None]
        rows = (self.reference_table[: counts.shape[0]] == indices).astype(np.int64)
        return rows @ counts @ (self.map_table[: counts.shape[1]] == indices).T


class _Side(NamedTuple):
    """A layer, and the number of its pixels or points in each of its classes."""

    layer: ClassLayer
    counts: np.ndarray

    @property
    def listed_indices(self) -> list[int]:
        """An inferred legend may have a class only to reach the minimum of two."""
        is_listed = self.layer.is_declared or self.layer.has_table
        return [index for index, count in enumerate(self.counts) if count or is_listed]

    @property
    def names(self) -> list[str]:
        return [self.layer.legend.classes[index] for index in self.listed_indices]


def has_class_names(layer: ClassLayer) -> bool:
    """Whether the names were given, and not generated from codes."""
    names = [name for name in layer.legend.classes if name != "background"]
    return not all(map(_GENERATED_NAME.fullmatch, names))


def match_classes(map_layer: ClassLayer, reference: ClassLayer, counts: np.ndarray) -> ClassMatch:
    """Return the match, or raise a FileError if there is none or ``counts`` contradicts it.

    Args:
        counts: The sum of ``SceneCounts.counts`` over all scenes.
    """
    map_side = _Side(map_layer, counts[:, :-1].sum(0))
    reference_side = _Side(reference, counts[:-1].sum(1))
    # The classes of the source side are assigned to those of the target side.
    is_map_target = has_class_names(map_layer) or (
        map_layer.is_declared and not has_class_names(reference)
    )
    target, source = (map_side, reference_side) if is_map_target else (reference_side, map_side)
    for match_sides in (_match_names, _match_colours, _match_binary, _match_values):
        if (assignments := match_sides(source, target)) is not None:
            break
    else:
        raise _build_mismatch_error(map_side, reference_side)
    classes, palette, target_table, source_table = _join_classes(source, target, assignments)
    tables = (target_table, source_table) if is_map_target else (source_table, target_table)
    match = ClassMatch(classes, palette, *tables)
    is_named = match_sides is _match_names and has_class_names(source.layer)
    if match_sides is not _match_names:
        pairs = [
            f"{source.layer.legend.classes[index]} = {classes[source_table[index]]}"
            for index in assignments
            if source_table[index] != IGNORE
        ]
        logger.info(f"Matched the classes of {source.layer.path}: {', '.join(pairs)}.")
    has_equal_codes = not map_layer.is_declared and _list_codes(source) == _list_codes(target)
    _check_agreement(match, counts, map_layer, is_certain=is_named or has_equal_codes)
    return match


def _build_mismatch_error(map_side: _Side, reference: _Side) -> FileError:
    """List only the names that differ, unless they are codes, whose whole ranges show a shift."""
    common_names = {*map_side.names} & {*reference.names} if has_class_names(map_side.layer) else ()
    map_names, reference_names = (
        _format_names([name for name in side.names if name not in common_names])
        for side in (map_side, reference)
    )
    return FileError(
        map_side.layer.path,
        f"has the classes {map_names}, which cannot be matched to {reference_names} in "
        f"{reference.layer.path}. {_REMEDY}",
    )


def _list_codes(side: _Side) -> set[Any]:
    codes = side.layer.legend.values or side.layer.legend.palette
    return {codes[index] for index in side.listed_indices}


def _format_names(names: list[str]) -> str:
    return f"{names[:20]}{f' and {len(names) - 20} more' * (len(names) > 20)}"


def _fold_class_name(name: str) -> str:
    return " ".join(re.split(r"[ _]+", fold_name(name).removeprefix("class ")))


def _match_names(source: _Side, target: _Side) -> dict[int, int] | None:
    """One side may have further classes. If both do, they may be the same under two names."""
    source_names, target_names = (
        {index: _fold_class_name(side.layer.legend.classes[index]) for index in side.listed_indices}
        for side in (source, target)
    )
    index_by_name = {name: index for index, name in target_names.items()}
    assignments = {i: index_by_name.get(name, UNKNOWN) for i, name in source_names.items()}
    has_extra_source = UNKNOWN in assignments.values()
    if has_extra_source and set(target_names) - set(assignments.values()):
        return None
    # A further colour that a model was not trained on marks unlabelled pixels, and is no class.
    is_colour_coded = source.layer.has_colours and source.layer.legend.values is None
    is_unlabelled = has_extra_source and is_colour_coded and target.layer.is_declared
    return None if is_unlabelled else assignments


def _match_colours(source: _Side, target: _Side) -> dict[int, int] | None:
    """As with a class table, rare colours that match no class are unlabelled."""
    legend, target_legend = source.layer.legend, target.layer.legend
    if not source.layer.has_colours or len(set(target_legend.palette)) < len(target_legend.palette):
        return None
    if legend.values is None:  # Inexact colours occur only in files without a palette.
        classes = target_legend.decode_colours(np.array(legend.palette, np.uint8).T).tolist()
    else:
        classes = [target_legend.colour_index.get(colour, UNKNOWN) for colour in legend.palette]
    is_unknown = np.equal(classes, UNKNOWN)
    if (fraction := source.counts[is_unknown].sum() / source.counts.sum()) > MAX_UNKNOWN_FRACTION:
        return None
    if fraction:
        names = [legend.classes[index] for index in np.flatnonzero(is_unknown).tolist()]
        logger.warning(
            f"{_format_names(names)} in {source.layer.path} match no class's colour. Their "
            f"{fraction:.1%} of the pixels are not scored."
        )
    return {i: IGNORE if is_unknown[i] else classes[i] for i in source.listed_indices}


def _match_binary(source: _Side, target: _Side) -> dict[int, int] | None:
    """Match a mask or unclassed footprints to two classes, of which one is the background."""
    legends = source.layer.legend, target.layer.legend
    if any(len(legend.classes) != 2 for legend in legends):
        return None
    if not any(_is_mask(legend) for legend in legends):
        return None
    backgrounds = [find_background(legend) for legend in legends]
    if backgrounds[0] is None or backgrounds[1] is None:
        return None
    return {backgrounds[0]: backgrounds[1], 1 - backgrounds[0]: 1 - backgrounds[1]}


def _is_mask(legend: Legend) -> bool:
    return "foreground" in legend.classes or legend.background is not None


def _match_values(source: _Side, target: _Side) -> dict[int, int] | None:
    """Every value of a side without names must be a value of the other."""
    target_legend = target.layer.legend
    if not has_class_names(target.layer) or not (target_legend.values or target.layer.has_table):
        return None
    assignments = {}
    for index, name in zip(source.listed_indices, source.names, strict=True):
        # The name has the label's code, whereas a map from predict has indices as its values.
        if not (code := re.fullmatch(r"class (-?\d+)", name)):
            return None
        assignments[index] = target_legend.value_index.get(int(code[1]), UNKNOWN)
    return None if UNKNOWN in assignments.values() else assignments


def _join_classes(
    source: _Side, target: _Side, assignments: dict[int, int]
) -> tuple[list[str], list[Colour], np.ndarray, np.ndarray]:
    """Return the classes, their colours, and the target's and the source's tables."""
    legend, source_legend = target.layer.legend, source.layer.legend
    indices = sorted({*target.listed_indices, *assignments.values()} - {IGNORE, UNKNOWN})
    classes, palette = [legend.classes[i] for i in indices], [legend.palette[i] for i in indices]
    target_table, source_table = np.full((2, 256), IGNORE, np.uint8)
    target_table[indices] = range(len(indices))
    for index, target_index in assignments.items():
        if target_index != UNKNOWN:
            source_table[index] = target_table[target_index]
        elif source.counts[index]:
            source_table[index] = len(classes)
            classes.append(source_legend.classes[index])
            palette.append(source_legend.palette[index])
    if extra_names := classes[len(indices) :]:
        logger.warning(
            f"Only {source.layer.path} has {_format_names(extra_names)}, so all of that counts as "
            "error. To leave a code out, name it 'ignore' in a class table."
        )
    return classes, palette, target_table, source_table


def _compute_kappa(confusion: np.ndarray) -> float:
    shares = confusion / max(confusion.sum(), 1)
    chance = shares.sum(0) @ shares.sum(1)
    return (shares.trace() - chance) / (1 - chance) if chance < 1 else 0.0


def _check_agreement(
    match: ClassMatch, counts: np.ndarray, map_layer: ClassLayer, is_certain: bool
) -> None:
    """Warn if another pairing of the classes agrees better, or raise if the match was a guess."""
    confusion = match.build_confusion(counts)
    _, columns = linear_sum_assignment(confusion + 0.5 * np.eye(len(confusion)), maximize=True)
    permuted = confusion[:, columns]
    gain = _compute_kappa(permuted) - max(_compute_kappa(confusion), 0)
    if gain < _SUSPECT_GAIN:
        return
    pairs = [
        f"{match.classes[column]!r} as {match.classes[row]!r}"
        for row, column in enumerate(columns)
        if row != column and permuted[row, row]
    ]
    reason = (
        f"agrees with the reference on {confusion.trace() / confusion.sum():.1%}, but would agree "
        f"on {permuted.trace() / confusion.sum():.1%} by reading the map's {', '.join(pairs[:8])}. "
        "The two may use different codes."
    )
    if gain >= _REFUSED_GAIN and not is_certain:
        raise FileError(map_layer.path, f"{reason} {_REMEDY}")
    logger.warning(f"{map_layer.path} {reason} Check the class tables.")
