"""The user's options for polygons, and the tracer's settings that follow from them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real

from mmseg_diff.errors import InputError
from mmseg_diff.geo.legend import Legend, fold_name

OUTLINE_STYLES = ("simple", "pixels")


@dataclass(frozen=True)
class OutlineOptions:
    """Which polygons to write, and how to generalise them.

    Attributes:
        outlines: ``simple`` for simplified outlines, or ``pixels`` for the exact pixel edges.
        min_area: Smaller regions are merged into a neighbour. It is in square metres, or in pixels
            if the map has no ground scale.
        classes: The names of the classes to write. The default is all of them.
        square: The names of the classes whose corners become right angles.
    """

    outlines: str = "simple"
    min_area: float = 0.0
    classes: Sequence[str] = ()
    square: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.outlines not in OUTLINE_STYLES:
            raise InputError(f"--outlines is {self.outlines!r}. Use simple or pixels.")
        if not isinstance(self.min_area, Real) or not 0 <= self.min_area < math.inf:
            raise InputError(f"--min-area is {self.min_area!r}. Use a finite number, 0 or more.")
        object.__setattr__(self, "min_area", float(self.min_area))
        for field_name in ("classes", "square"):
            names = getattr(self, field_name) or ()
            names = [names] if isinstance(names, str) else names
            object.__setattr__(self, field_name, tuple(sorted(set(map(str, names)))))
        if self.square and self.outlines == "pixels":
            raise InputError("--square moves outlines, and --outlines pixels keeps them. Use one.")

    def get_class_indices(self, legend: Legend) -> tuple[list[int], list[int]]:
        """Return the indices of the classes to write and to square. Raise for an unknown name."""
        selected_indices = _find_class_indices(self.classes, legend, "--vector-classes")
        return (
            selected_indices or list(range(len(legend.classes))),
            _find_class_indices(self.square, legend, "--square"),
        )


@dataclass(frozen=True)
class TraceSettings:
    """How to trace a raster, in its own values and pixels.

    Attributes:
        nodata: Pixels of this value get no polygon, and their boundary is never moved.
        min_pixels: Smaller regions are merged into a neighbour, if they have one.
        selected_values: The values that get polygons. None selects all but ``nodata``.
        squared_values: The values whose polygons get right angles.
    """

    nodata: int
    simplify: bool = True
    min_pixels: float = 0
    selected_values: Collection[int] | None = None
    squared_values: Collection[int] = ()


def _find_class_indices(names: Sequence[str], legend: Legend, option: str) -> list[int]:
    indices = []
    for name in names:
        matches = [i for i, other in enumerate(legend.classes) if other == name] or [
            i for i, other in enumerate(legend.classes) if fold_name(other) == fold_name(name)
        ]
        if not matches:
            raise InputError(
                f"{option} names {name!r}, which is not a class of the model. Choose from "
                f"{', '.join(map(repr, legend.classes))}."
            )
        indices += matches
    return indices
