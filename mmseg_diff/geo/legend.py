"""A data set's classes, and their encoding in label files."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mmseg_diff.errors import ConfigError
from mmseg_diff.geo.palette import Colour, build_default_palette
from mmseg_diff.limits import MAX_CLASSES

IGNORE = 255
UNKNOWN = 254
_UNCACHED = 253
_MAX_COLOUR_DISTANCE = 64
_FILL_VALUES = frozenset(
    (-1, -99, -100, -128, -999, -9999, -32767, -32768, -99_999, -999_999, -(2**31), 1 - 2**31)
) | {255, 32_767, 65_535, 2**31 - 1, 2**32 - 1}
_MIN_FLOAT_FILL = 1e18


@dataclass(frozen=True)
class Legend:
    """Converts label codes to class indices, ``IGNORE`` or ``UNKNOWN``.

    Attributes:
        palette: One colour per class, for maps and for reading colour labels.
        values: One code per class, in single-band labels or a polygon attribute. The default is
            0, 1, 2 and so on. With None, a paletted label is read by its colours.
        ignore: Codes and colours that mean unlabelled. So do 255 and other conventional fill
            values, unless they are classes.
        attribute: The polygon attribute that holds a code or a class name.
        background: The class of pixels that no polygon covers. With None they are unlabelled.
        aliases: Pairs of a further value, colour or polygon class name and the index of its class.
        threshold: For soft masks and instance IDs. Values from it upwards count as the highest of
            ``values``, and the others as the lowest.
        one_hot_start: For labels with one band per class, the value that band 1 stands for. A pixel
            in which no band is set has that value minus 1.
        masked_class: The class of pixels that a label's mask or alpha band hides. With None they
            are unlabelled.
    """

    classes: Sequence[str]
    palette: Sequence[Any] = ()
    values: Sequence[int] | None = None
    ignore: Sequence[Any] = (IGNORE,)
    attribute: str | None = None
    background: int | None = None
    aliases: Sequence[Any] | None = None
    threshold: float | None = None
    one_hot_start: int | None = None
    masked_class: int | None = None

    def __post_init__(self) -> None:
        class_count = len(self.classes)
        if not 2 <= class_count <= MAX_CLASSES:
            raise ConfigError(
                "legend.classes",
                f"has length {class_count}. A model needs 2 to {MAX_CLASSES} classes.",
            )
        palette = tuple(tuple(colour) for colour in self.palette) or build_default_palette(
            self.classes
        )
        object.__setattr__(self, "classes", tuple(self.classes))
        object.__setattr__(self, "palette", palette)
        object.__setattr__(self, "ignore", tuple(map(_freeze_code, self.ignore)))
        if self.values is not None:
            object.__setattr__(self, "values", tuple(self.values))
        if (
            len(palette) != class_count
            or len(set(self.values or range(class_count))) != class_count
        ):
            raise ConfigError(
                "legend",
                f"needs one palette colour and one distinct value for each of its "
                f"{class_count} classes.",
            )
        aliases = tuple((_freeze_code(code), index) for code, index in self.aliases or ())
        object.__setattr__(self, "aliases", aliases or None)
        indices = [self.background, self.masked_class, *(index for _, index in aliases)]
        if any(index is not None and index not in range(class_count) for index in indices):
            raise ConfigError(
                "legend",
                f"has background={self.background}, masked_class={self.masked_class} and "
                f"aliases={self.aliases}. Use class indices from 0 to {class_count - 1}.",
            )
        if self.threshold is not None and class_count != 2:
            raise ConfigError("legend.threshold", f"needs 2 classes, not {class_count}. Remove it.")

    def reorder(self, classes: Sequence[str]) -> Self:
        """Return a legend that decodes the same codes into the order of ``classes``.

        ``classes`` is a permutation of this legend's names, in any letter case.
        """
        names, new_names = list(self.classes), list(classes)
        if sorted(names) != sorted(new_names):
            names, new_names = [*map(fold_name, names)], [*map(fold_name, new_names)]
        if new_names == names:
            return replace(self, classes=classes)
        if sorted(names) != sorted(new_names) or len(set(names)) < len(names):
            raise ConfigError(
                "legend.classes",
                f"is {list(self.classes)}, which cannot be matched by name to {list(classes)}. "
                "Use the same distinct names in both.",
            )
        order = [names.index(name) for name in new_names]
        # Explicit values would stop paletted labels from being read by colour.
        aliases = {} if self.values else {index: index for index in range(len(names))}
        aliases |= dict(self.aliases or ())
        return replace(
            self,
            classes=classes,
            palette=[self.palette[index] for index in order],
            values=[self.values[index] for index in order] if self.values else None,
            background=None if self.background is None else order.index(self.background),
            masked_class=None if self.masked_class is None else order.index(self.masked_class),
            aliases=[(code, order.index(index)) for code, index in aliases.items()],
        )

    @property
    def foreground(self) -> int:
        """The class of polygons without an attribute, in a legend of two classes."""
        return self._highest_class if self.background is None else 1 - self.background

    @cached_property
    def _highest_class(self) -> int:
        return max((code, i) for code, i in self.value_index.items() if i != IGNORE)[1]

    @cached_property
    def value_index(self) -> dict[int, int]:
        index = {code: IGNORE for code in (IGNORE, *self.ignore) if isinstance(code, int)}
        index |= {code: i for i, code in enumerate(self.values or range(len(self.classes)))}
        return index | {code: i for code, i in self.aliases or () if isinstance(code, int)}

    @cached_property
    def colour_index(self) -> dict[Colour, int]:
        index: dict[Any, int] = {}
        if self.values is not None:  # Editors save grey masks as RGB.
            index = {(v, v, v): i for v, i in self.value_index.items() if 0 <= v <= 255}
        index |= {code: IGNORE for code in self.ignore if isinstance(code, tuple)}
        index |= {colour: i for i, colour in enumerate(self.palette)}
        return index | {code: i for code, i in self.aliases or () if isinstance(code, tuple)}

    def decode_values(self, codes: np.ndarray) -> np.ndarray:
        if codes.dtype == np.uint8:
            return self._byte_table.take(codes)
        if self.threshold is not None:
            return self._apply_threshold(codes, self.threshold)
        unique_codes, inverse = np.unique(codes, return_inverse=True)
        table = [self._decode_value(code) for code in unique_codes.tolist()]
        return np.array(table, np.uint8)[inverse].reshape(codes.shape)

    def _decode_value(self, code: Any) -> int:
        return self.value_index.get(code, IGNORE if is_fill_value(code) else UNKNOWN)

    def _apply_threshold(self, codes: np.ndarray, threshold: float) -> np.ndarray:
        """Positive fill values are ignored only if listed, since they are also levels and IDs."""
        high_class = self._highest_class
        classes = np.where(codes >= threshold, np.uint8(high_class), np.uint8(1 - high_class))
        ignored_values = [code for code in self.ignore if self.value_index.get(code) == IGNORE]
        is_valid = (codes > -1) & (codes < _MIN_FLOAT_FILL) & ~np.isin(codes, ignored_values)
        classes[~is_valid] = IGNORE
        return classes

    def decode_attribute(self, code: int | str | None) -> int:
        """Decode a polygon's attribute, which is a value, a class name or empty."""
        if code is None:
            return IGNORE
        if isinstance(code, str):
            default = IGNORE if is_ignored_name(code) else UNKNOWN
            return self._name_index.get(code, self._name_index.get(fold_name(code), default))
        if self.values is None and str(code) in self.classes:
            return self.classes.index(str(code))
        return self._decode_value(code)

    @cached_property
    def _name_index(self) -> dict[str, int]:
        pairs = [
            *((code, IGNORE) for code in self.ignore),
            *((name, index) for index, name in enumerate(self.classes)),
            *(self.aliases or ()),
        ]
        index = {name: i for name, i in pairs if isinstance(name, str)}
        return {fold_name(name): i for name, i in index.items()} | index

    def decode_colours(self, rgb: np.ndarray) -> np.ndarray:
        """Decode (3, ...) bytes. An inexact colour matches the nearest one within tolerance."""
        keys = pack_colours(rgb)
        classes = self._colour_table.take(keys)
        if _UNCACHED in classes:
            uncached_keys = np.unique(keys[classes == _UNCACHED])
            for start in range(0, uncached_keys.size, 4096):
                chunk = uncached_keys[start : start + 4096]
                self._colour_table[chunk] = self._match_nearest_colours(unpack_colours(chunk))
            classes = self._colour_table.take(keys)
        return classes

    def _match_nearest_colours(self, colours: np.ndarray) -> np.ndarray:
        legend_colours = np.array(list(self.colour_index), float)
        pairwise_distances = np.linalg.norm(legend_colours[:, None] - legend_colours, axis=-1)
        tolerances = np.minimum(
            0.4 * np.where(pairwise_distances > 0, pairwise_distances, np.inf).min(1),
            _MAX_COLOUR_DISTANCE,
        )
        distance = np.linalg.norm(colours[:, None] - legend_colours, axis=-1)
        nearest = distance.argmin(1)
        classes = np.array(list(self.colour_index.values()))[nearest]
        return np.where(distance.min(1) <= tolerances[nearest], classes, UNKNOWN)

    @cached_property
    def _byte_table(self) -> np.ndarray:
        if self.threshold is not None:
            return self._apply_threshold(np.arange(256), self.threshold)
        return np.array([self._decode_value(code) for code in range(256)], np.uint8)

    @cached_property
    def _colour_table(self) -> np.ndarray:
        return np.full(1 << 24, _UNCACHED, np.uint8)


def _freeze_code(code: Any) -> Any:
    return code if isinstance(code, int | float | str) else tuple(code)


def fold_name(name: str) -> str:
    """Return the key by which class names are compared, without case or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_fill_value(value: float) -> bool:
    """Whether ``value`` conventionally means nodata, as NaN and the limits of data types do."""
    return value in _FILL_VALUES or not abs(value) < _MIN_FLOAT_FILL


def format_codes(codes: Sequence[Any]) -> str:
    return ", ".join(
        "#{:02x}{:02x}{:02x}".format(*c) if type(c) is tuple else str(c) for c in codes
    )


def is_ignored_name(name: str) -> bool:
    letters = "".join(filter(str.isalpha, name.casefold()))
    return letters in ("ignore", "ignored", "unlabelled", "unlabeled", "nodata", "void")


def pack_colours(rgb: np.ndarray) -> np.ndarray:
    keys = rgb[0].astype(np.uint32)
    for band in rgb[1:3]:
        keys <<= 8
        keys |= band
    return keys


def unpack_colours(keys: np.ndarray) -> np.ndarray:
    return np.stack([keys >> 16, keys >> 8 & 255, keys & 255], axis=-1)
