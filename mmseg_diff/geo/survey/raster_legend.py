"""Inference of the legend of label rasters."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_diff.errors import FileError
from mmseg_diff.geo.legend import IGNORE, UNKNOWN, Legend, format_codes, is_fill_value
from mmseg_diff.geo.survey.label_counts import LabelCounts
from mmseg_diff.geo.survey.label_encoding import (
    BinaryEncoding,
    detect_binary_encoding,
    detect_one_hot_encoding,
)
from mmseg_diff.limits import MAX_CLASSES

MAX_UNKNOWN_FRACTION = 0.05
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_BINARY_LEGEND = Legend(["background", "foreground"], [(40, 40, 40), _WHITE])
# The names that mmseg's converters give to tiles of Vaihingen and Potsdam.
_ISPRS_TILE_NAME = re.compile(r"(area\d+|\d_\d+)(_\d+){4}\.png")


def survey_rasters(
    paths: Sequence[Path], table_legend: Legend | None, table: Path | None
) -> tuple[Legend, list[str]]:
    """Return the legend and notes. ``table_legend`` is the content of the class table."""
    one_hot_start = _choose_one_hot_start(paths, table_legend)
    counts = LabelCounts(paths, one_hot_start)
    legend, notes = _match_binary_labels(counts, table_legend or _BINARY_LEGEND)
    if legend is None and table and table_legend:
        legend, notes = _ignore_unlisted_codes(table_legend, counts, table)
    elif legend is None:
        legend, notes = _infer_legend(counts)
    if one_hot_start is not None:
        notes.append(f"The labels are one-hot, and band 1 is the value {one_hot_start}.")
    class_count = len(legend.classes)
    summary = (
        f"Read {class_count} classes from {table}."
        if table
        else f"Found {class_count} classes. To name them, add classes.csv and run again."
    )
    return replace(legend, one_hot_start=one_hot_start), [summary, *notes]


def _choose_one_hot_start(paths: Sequence[Path], table_legend: Legend | None) -> int | None:
    """Return band 1's value, which is the second if the pixels in no band are a class."""
    if (encoding := detect_one_hot_encoding(paths)) is None:
        return None
    if table_legend:
        values = [value for value, index in table_legend.value_index.items() if index != IGNORE]
        if (extra_count := len(values) - encoding.band_count) in (0, 1):
            return min(values) + extra_count
    return int(encoding.unset_fraction > MAX_UNKNOWN_FRACTION)


def _match_binary_labels(counts: LabelCounts, legend: Legend) -> tuple[Legend | None, list[str]]:
    """Give ``legend`` the codes of two-class masks, or return None if these labels are none."""
    if len(legend.classes) != 2 or legend.aliases or counts.one_hot_start is not None:
        return None, []
    values = legend.values
    is_reversed = values[0] > values[1] if values else legend.palette[1] == _BLACK
    foreground = 0 if is_reversed else 1
    visible_codes = [*counts.values, *counts.colours]
    if counts.masked_count and len(visible_codes) == 1 and visible_codes != [0]:
        aliases = [(visible_codes[0], foreground)]
        ignore = [code for code in legend.ignore if code not in visible_codes]
        return replace(legend, ignore=ignore, aliases=aliases, masked_class=1 - foreground), [
            f"The labels have one code, so transparent pixels are "
            f"{legend.classes[1 - foreground]!r}."
        ]
    encoding = detect_binary_encoding(counts)
    if encoding is None or not set(legend.values or ()) <= {0, 1, 255, encoding.maximum}:
        return None, []
    return _apply_binary_encoding(legend, encoding, foreground)


def _apply_binary_encoding(
    legend: Legend, encoding: BinaryEncoding, foreground: int
) -> tuple[Legend, list[str]]:
    maximum, threshold = encoding.maximum, encoding.threshold
    ignore = [code for code in legend.ignore if code not in (0, maximum, IGNORE)]
    legend = replace(
        legend,
        values=[0, maximum] if foreground else [maximum, 0],
        ignore=list(dict.fromkeys([*ignore, *encoding.fill_values])),
        threshold=threshold,
    )
    note = f"The labels {encoding.description}, so "
    if threshold is None:
        return legend, [f"{note}{maximum} is {legend.classes[foreground]!r}."]
    return legend, [
        f"{note}values from {threshold:g} are {legend.classes[foreground]!r}. "
        "If the values are classes, list them in classes.csv."
    ]


def _infer_legend(counts: LabelCounts) -> tuple[Legend, list[str]]:
    if counts.values and counts.colours:
        raise FileError(
            counts.paths[0],
            "and the other labels mix class values and colours. Map both to classes in "
            "classes.csv, with the columns value,colour,name.",
        )
    legend = _build_colour_legend(counts) if counts.colours else _build_value_legend(counts)
    notes = []
    if ignored_codes := [c for c in legend.ignore if c in counts.values or c in counts.colours]:
        notes.append(
            f"{format_codes(ignored_codes)} is treated as unlabelled. To make it a class, "
            "list it in classes.csv."
        )
    values = legend.values or ()
    if IGNORE in values:
        notes.append("The values are evenly spaced grey levels, so 255 is a class.")
    if len(values) > 2 and 0 in values and "ann_dir" in counts.paths[0].parts:
        notes.append(
            "0 is a class. If it means unlabelled, as with mmseg's reduce_zero_label, "
            "name it 'ignore' in classes.csv."
        )
    return legend, notes


def _find_fill_values(counts: LabelCounts) -> set[Any]:
    """Return the values that mean unlabelled, by declaration or by convention."""
    values = set(counts.values)
    fill_values = set(filter(is_fill_value, values)) if values != {-1, 1} else set()
    if len(values - fill_values - counts.nodata) >= 2:  # Binary masks often declare 0 as nodata.
        fill_values |= values & counts.nodata
    is_isprs = all(_ISPRS_TILE_NAME.fullmatch(path.name) for path in counts.paths)
    if is_isprs and 6 in values and values <= set(range(7)):
        fill_values.add(0)
    return fill_values


def _build_value_legend(counts: LabelCounts) -> Legend:
    ignore = {IGNORE, *(value for value in _find_fill_values(counts) if abs(value) < 2**32)}
    values = sorted(counts.values)
    if counts.is_lossy and len(peaks := _merge_similar_codes(counts.values, 24)) > 1:
        values = sorted(peaks)
    grey_levels = np.linspace(0, 255, len(values))
    if len(values) > 2 and IGNORE not in counts.nodata and np.allclose(values, grey_levels, atol=1):
        ignore.remove(IGNORE)
    values = [value for value in values if value not in ignore and abs(value) < 2**32]
    _check_class_count(counts, [] if counts.has_fractions else values)
    colours = counts.table_colours
    palette = [colours[value] for value in values] if {*values} <= {*colours} else []
    integer_ignore = sorted(value for value in ignore if isinstance(value, int))
    return Legend([f"class {value}" for value in values], palette, values, integer_ignore)


def _build_colour_legend(counts: LabelCounts) -> Legend:
    colours = counts.colours
    distinct = _merge_similar_codes(colours, 48 if counts.is_lossy else 8)
    ignore = [c for c in distinct if len(set(c)) == 1 and c[0] in counts.nodata]
    if colours[_BLACK] < 0.01 * colours.total() and _BLACK not in ignore:
        ignore.append(_BLACK)
    if len(distinct) <= 2:
        ignore = []
    palette = sorted(set(distinct) - set(ignore))
    _check_class_count(counts, palette)
    return Legend([format_codes([colour]) for colour in palette], palette, None, ignore)


def _merge_similar_codes(codes: Counter[Any], tolerance: float) -> list[Any]:
    """Return the codes that are farther than ``tolerance`` from each more frequent one."""
    distinct: list[Any] = []
    for code, _ in codes.most_common(4096):
        distances = np.linalg.norm(np.reshape(distinct, (-1, np.size(code))) - code, axis=1)
        if distances.min(initial=np.inf) > tolerance:
            distinct.append(code)
    return distinct


def _check_class_count(counts: LabelCounts, codes: Sequence[Any]) -> None:
    if not 2 <= len(codes) <= MAX_CLASSES:
        raise FileError(
            counts.paths[0],
            f"and the other labels do not contain 2 to {MAX_CLASSES} distinct integers or "
            "colours. Check that they are labels, or list the classes in classes.csv.",
        )


def _ignore_unlisted_codes(
    legend: Legend, counts: LabelCounts, table: Path
) -> tuple[Legend, list[str]]:
    """Ignore codes missing from ``table``. Raise a FileError above ``MAX_UNKNOWN_FRACTION``."""
    values, colours = counts.values, counts.colours
    if counts.table_colours and legend.values is None:
        values, colours = Counter(), counts.paletted_colours
    if 0 in _find_fill_values(counts) - counts.nodata and 0 not in legend.value_index:
        legend = replace(legend, ignore=[*legend.ignore, 0])
    known_codes = {*legend.value_index, *counts.nodata}
    unlisted = Counter(
        {v: n for v, n in values.items() if v not in known_codes and not is_fill_value(v)}
    )
    if unlisted and legend.values is None:
        raise FileError(
            table,
            "lists only colours, but the labels contain the values "
            f"{format_codes(sorted(values)[:12])}. Add a value column.",
        )
    if colours:
        classes = legend.decode_colours(np.array(list(colours), np.uint8).T)
        unlisted.update(
            {
                colour: colours[colour]
                for colour, index in zip(colours, classes, strict=True)
                if index == UNKNOWN and not (len(set(colour)) == 1 and colour[0] in counts.nodata)
            }
        )
    if not unlisted:
        return legend, []
    unlisted_fraction = unlisted.total() / (values.total() + colours.total())
    most_common_codes = [code for code, _ in unlisted.most_common(8)]
    reason = (
        f"lacks {format_codes(most_common_codes)}, "
        f"found in {unlisted_fraction:.1%} of the label pixels."
    )
    if unlisted_fraction > MAX_UNKNOWN_FRACTION:
        raise FileError(
            table, f"{reason} Add a row for each, with a class name or the name 'ignore'."
        )
    ignore = [*legend.ignore, *(code for code in most_common_codes if not isinstance(code, float))]
    return replace(legend, ignore=ignore), [f"{table} {reason} They are treated as unlabelled."]
