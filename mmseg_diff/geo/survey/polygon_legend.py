"""Inference of the legend of polygon labels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygon_file import open_polygons
from mmseg_diff.geo.legend import IGNORE, Legend, fold_name, is_fill_value, is_ignored_name
from mmseg_diff.geo.survey.class_attribute import AttributeSurvey, find_background
from mmseg_diff.geo.survey.sampling import map_readable_items
from mmseg_diff.limits import MAX_CLASSES


def survey_polygons(
    paths: Sequence[Path], table_legend: Legend | None, attribute: str | None
) -> tuple[Legend, list[str]]:
    """Return the legend and notes. ``attribute`` is a name, ``none``, or None to infer it."""
    survey = AttributeSurvey(map_readable_items(open_polygons, paths))
    if not attribute:
        attribute = survey.choose_attribute(table_legend)
    elif attribute not in survey.columns:
        if attribute.casefold() != "none":
            raise FileError(
                paths[0],
                f"has no attribute {attribute!r}. Use one of {list(survey.columns)}, or none.",
            )
        attribute = None
    codes = survey.columns.get(attribute or "", {}).keys()
    if len(codes) > MAX_CLASSES and table_legend is None:
        raise FileError(
            paths[0],
            f"has {len(codes):,} values of {attribute!r}, and the limit is {MAX_CLASSES} classes. "
            "Choose another --attribute, or --attribute none.",
        )
    legend = table_legend or _build_legend(codes)
    if legend is None:
        legend, attribute = Legend(["background", survey.name_footprints(attribute)]), None
    background = _choose_background(legend, codes if attribute else None)
    legend = replace(legend, attribute=attribute, background=background)
    return legend, _list_notes(legend, survey)


def _build_legend(codes: Iterable[Any]) -> Legend | None:
    """Return the legend of an attribute's values, or None if they are all the same."""
    codes = sorted(codes, key=lambda code: (type(code) is str, code))
    if codes in ([0, 255], [0, 65_535]):
        return Legend(["background", "foreground"], values=codes, ignore=())
    ignore = [
        code
        for code in codes
        if (is_ignored_name(code) if isinstance(code, str) else is_fill_value(code))
        and codes != [-1, 1]
    ]
    codes = [code for code in codes if code not in ignore]
    names = list({fold_name(str(code)): str(code) for code in reversed(codes)}.values())[::-1]
    if not names or (len(names) == 1 and not ignore):
        return None
    if any(isinstance(code, str) for code in codes):
        return Legend(names if len(names) > 1 else ["background", *names])
    ignore = sorted({IGNORE, *(code for code in ignore if isinstance(code, int))})
    if len(codes) == 1:
        return Legend(["background", "foreground"], values=[int(not codes[0]), *codes])
    return Legend([f"class {code}" for code in codes], values=codes, ignore=ignore)


def _choose_background(legend: Legend, codes: Iterable[Any] | None) -> int | None:
    """Return the class outside the polygons. ``codes`` is None for footprints."""
    background = find_background(legend)
    if codes is None:
        return background or 0
    if background is not None and fold_name(legend.classes[background]) == "background":
        return background
    absent_classes = {0, 1} - {legend.decode_attribute(code) for code in codes}
    return absent_classes.pop() if len(legend.classes) == 2 and len(absent_classes) == 1 else None


def _list_notes(legend: Legend, survey: AttributeSurvey) -> list[str]:
    attribute, background = legend.attribute, legend.background
    if attribute is None:
        source = f"all {legend.classes[legend.foreground]!r}"
    else:
        source = f"classed by {attribute!r}"
    outside = "unlabelled" if background is None else repr(legend.classes[background])
    notes = [f"Labels are polygons, {source}. Ground outside them is {outside}."]
    other_names = [name for name, codes in survey.columns.items() if codes and name != attribute]
    if other_names:
        notes.append(f"To take the classes from one of {other_names}, name it with --attribute.")
    if attribute is not None:
        notes.append("To make all polygons one class on a background, pass --attribute none.")
        if ignored_codes := [
            code for code in survey.columns[attribute] if legend.decode_attribute(code) == IGNORE
        ]:
            notes.append(f"Polygons with {attribute!r} in {ignored_codes} are unlabelled.")
    return notes
