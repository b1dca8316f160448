"""Selection of the polygon attribute that holds the class, if the evidence supports one."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygon_file import PolygonFile
from mmseg_diff.geo.legend import IGNORE, UNKNOWN, Legend, fold_name
from mmseg_diff.limits import MAX_CLASSES

# Attribute names are matched in snake case.
_CLASS_NAME = re.compile(
    r"(.*_)?(f?class(e|es|ification)?|cls|klasse|clase|[ck]ategor(y|ie|ia)|label|land_?use"
    r"|(land)?cover|lulc|c?lc|crop|species|habitat)(_?(id|name|code|value|val|type|num|no|\d+))*"
)
_GENERIC_NAME = re.compile(r"type?|kind|code(_?\d+)?|value|dn|grid_?code|raster_val")
_IDENTIFIER_NAME = re.compile(
    r"(.*_)?(f?id|[gou]id|uuid|objectid|index|area|leng(th)?|perimeter|height|date)(_.*)?"
)
_BUILDING_WORDS = (
    "building|built|urban|roof|house|residential|commercial|industrial|apartment|garage|shed"
    "|detached|school|church|retail"
)
_CLASS_WORDS = [
    re.compile(rf"(?<![a-z])({words})(e?s)?(?![a-z])")
    for words in (
        _BUILDING_WORDS,
        "road|street|highway|impervious|pavement|parking|railway",
        "water|river|lake|pond|sea|pool|wetland",
        "tree|forest|wood|woodland",
        "grass|grassland|vegetation|meadow|pasture|shrub|scrub",
        "crop|cropland|field|farmland|agriculture",
        "bare|barren|soil|sand|rock",
        "car|vehicle|truck|ship|boat|aircraft",
        "background|other|clutter",
    )
]
_FOOTPRINT_TYPE = re.compile(
    rf"({_BUILDING_WORDS}|way|area|node|relation|(multi)?polygon|feature|yes)s?"
)
_METADATA_NAME = re.compile(
    r"(.*_)?(source|status|state|author|user|editor|check(ed)?|verified|quality|notes?|comments?"
    r"|roof|material|colou?r|shape|addr(ess)?|street|city|district|region|owner|method|layer|tile"
    r"|image|file|building|amenity|use|usage|function)(_.*)?"
)
_FLAG_VALUE = re.compile(r"y(es)?|no?|t(rue)?|f(alse)?")
_MIN_PARTITION_COVERAGE = 0.75


class AttributeSurvey:
    """The attributes of some polygon files.

    Attributes:
        columns: For each attribute, the number of polygons with each value other than None.
    """

    def __init__(self, files: Sequence[PolygonFile]) -> None:
        self._files = files
        self._polygon_count = sum(len(file.shapes) for file in files)
        self.columns: dict[str, Counter[Any]] = {}
        for file in files:
            for name, column in file.attributes.items():
                codes = self.columns.setdefault(name, Counter())
                codes.update(code for code in column if code is not None)

    def choose_attribute(self, table_legend: Legend | None) -> str | None:
        """Return the attribute that holds the class, or None if the polygons are footprints."""
        names = [name for name, codes in self.columns.items() if codes]
        if table_legend is None:
            return self._choose_by_evidence(names)
        classes = {
            name: {table_legend.decode_attribute(code) for code in self.columns[name]} - {IGNORE}
            for name in names
        }
        partial_matches = [name for name in names if classes[name] - {UNKNOWN}]
        matches = [name for name in partial_matches if UNKNOWN not in classes[name]]
        if text_matches := [name for name in matches if self._is_text(name)]:
            return max(text_matches, key=lambda name: self.columns[name].total())
        if attribute := self._choose_by_evidence(matches or partial_matches):
            return attribute
        if len(table_legend.classes) == 2 and (
            find_background(table_legend) is not None or not matches
        ):
            return None  # A flag of 0 and 1 fits the table of footprints by chance.
        names = matches or [name for name in names if not _matches(_IDENTIFIER_NAME, name)]
        return self._choose_by_evidence(names) or self._choose_only_attribute(names)

    def has_class_evidence(self, name: str) -> bool:
        """Whether the attribute holds text or is named like a class, unlike a count of floors."""
        return self._is_text(name) or self._has_class_name(name) or _matches(_GENERIC_NAME, name)

    def name_footprints(self, attribute: str | None) -> str:
        """Return the class name that all polygons share, or else ``foreground``."""
        for name in [attribute] if attribute else self.columns:
            texts = {fold_name(str(code)): str(code) for code in self.columns[name]}
            if len(texts) != 1 or not self._is_text(name) or "background" in texts:
                continue
            (text,) = texts.values()
            is_type = _matches(_GENERIC_NAME, name) and not _FOOTPRINT_TYPE.fullmatch(text.lower())
            if attribute or is_type or _count_class_groups([text]):
                return text
        return "foreground"

    def _choose_by_evidence(self, names: list[str]) -> str | None:
        names = [name for name in names if self._is_categorical(name)]
        for has_evidence in (self._has_class_name, self._has_class_words, self._has_generic_name):
            if supported_names := list(filter(has_evidence, names)):
                return max(supported_names, key=self._rank_attribute)
        names = [
            name
            for name in names
            if len(self.columns[name]) > 1 and not _matches(_IDENTIFIER_NAME, name)
        ]
        if not self._is_partition:
            names = list(filter(self._has_repeated_names, names))
        return self._choose_only_attribute(names)

    def _has_repeated_names(self, name: str) -> bool:
        """Whether a few words recur, which are neither flags, metadata nor types of footprint."""
        codes = self.columns[name]
        return (
            self._is_text(name)
            and len(codes) <= codes.total() / 2
            and not _matches(_METADATA_NAME, name)
            and not any(_FLAG_VALUE.fullmatch(fold_name(str(code))) for code in codes)
            and not self._has_footprint_types(name)
        )

    def _has_footprint_types(self, name: str) -> bool:
        codes = self.columns[name]
        type_count = sum(bool(_FOOTPRINT_TYPE.fullmatch(fold_name(str(code)))) for code in codes)
        return type_count > len(codes) / 2 or (type_count > 0 and "building" not in codes)

    def _choose_only_attribute(self, names: list[str]) -> str | None:
        """Attributes with equal counts, such as a code and its name, are the same choice."""
        if len({tuple(sorted(self.columns[name].values())) for name in names}) > 1:
            raise FileError(
                self._files[0].path,
                f"has the attributes {names}. Select the class attribute with --attribute, or "
                "pass --attribute none if all polygons are one class.",
            )
        return max(names, key=self._rank_attribute, default=None)

    def _rank_attribute(self, name: str) -> tuple[bool, ...]:
        return len(self.columns[name]) > 1, name.casefold() == "class", self._is_text(name)

    def _is_text(self, name: str) -> bool:
        return any(isinstance(code, str) for code in self.columns[name])

    def _is_categorical(self, name: str) -> bool:
        """Whether the attribute is neither a measurement, an identifier nor mostly empty."""
        codes = self.columns[name]
        if len(codes) > MAX_CLASSES or any(re.fullmatch(r"-?\d+\.\d+", str(c)) for c in codes):
            return False
        if codes.total() < self._polygon_count / 2 and not self._has_class_words(name):
            return False
        is_unique = len(codes) > max(12, 0.8 * codes.total())
        return not is_unique or (_matches(_CLASS_NAME, name) and self._is_partition)

    def _has_class_name(self, name: str) -> bool:
        return _matches(_CLASS_NAME, name)

    def _has_class_words(self, name: str) -> bool:
        """Whether the values name several kinds of land cover."""
        texts = [fold_name(str(code)) for code in self.columns[name]]
        known_count = sum(_count_class_groups([text]) > 0 for text in texts)
        return len(texts) > 1 and _count_class_groups(texts) > 1 and known_count >= len(texts) / 2

    def _has_generic_name(self, name: str) -> bool:
        """Whether the name is like ``type``, and the values are no types of footprint."""
        return (
            _matches(_GENERIC_NAME, name)
            and len(self.columns[name]) > 1
            and not self._has_footprint_types(name)
        )

    @cached_property
    def _is_partition(self) -> bool:
        """Whether the polygons tile the ground, as land cover does and footprints do not."""
        areas = [file.measure_areas() for file in self._files if len(file.shapes) > 1]
        return sum(area - _MIN_PARTITION_COVERAGE * hull_area for area, hull_area in areas) > 0


def find_background(legend: Legend) -> int | None:
    """Return the class named ``background`` or else the one with the value 0."""
    names = [fold_name(name) for name in legend.classes]
    if "background" in names:
        return names.index("background")
    return legend.values.index(0) if legend.values and 0 in legend.values else None


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).casefold()
    return bool(pattern.fullmatch(snake_case))


def _count_class_groups(texts: Sequence[str]) -> int:
    return sum(any(words.search(text.casefold()) for text in texts) for words in _CLASS_WORDS)
