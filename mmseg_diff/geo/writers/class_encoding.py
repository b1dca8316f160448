"""The pixel values of a class raster: class indices, or the user's own class codes."""

from dataclasses import dataclass

import numpy as np
from rasterio.io import DatasetReader

from mmseg_diff.geo.legend import IGNORE, Legend

ENCODING_TAG = "MMSEG_DIFF_ENCODING"  # It is "codes" in a raster of codes, and otherwise absent.
CODES_TAG = "MMSEG_DIFF_CODES"  # The comma-separated codes of such a raster, in class order.


@dataclass(frozen=True)
class ClassEncoding:
    """``values`` has the pixel value of each class index."""

    values: tuple[int, ...]
    dtype: str = "uint8"
    nodata: int = IGNORE

    @property
    def is_identity(self) -> bool:
        return self.values == tuple(range(len(self.values)))

    def encode_classes(self, classes: np.ndarray) -> np.ndarray:
        """Convert uint8 class indices, with ``IGNORE`` as nodata, to pixel values."""
        if self.is_identity:
            return classes
        table = np.full(256, self.nodata, self.dtype)
        table[: len(self.values)] = self.values
        return table[classes]

    def decode_values(self, values: np.ndarray) -> np.ndarray:
        """Return the int32 class indices of ``values``, which must not include nodata."""
        order = np.argsort(self.values).astype(np.int32)
        return order[np.searchsorted(self.values, values, sorter=order)]


def get_class_codes(legend: Legend) -> tuple[int, ...]:
    return tuple(map(int, legend.values or range(len(legend.classes))))


def build_class_encoding(legend: Legend, use_codes: bool = False) -> ClassEncoding:
    """Use the smallest type that holds the values. Nodata is its highest value that is no class."""
    values = get_class_codes(legend) if use_codes else tuple(range(len(legend.classes)))
    for dtype in ("uint8", "uint16", "int16", "int32", "int64"):
        limits: np.iinfo = np.iinfo(dtype)
        if limits.min <= min(values) and max(values) <= limits.max:
            break
    highest = min(limits.max, 2**53 - 1)  # rasterio passes nodata as a float64.
    nodata = next(value for value in range(highest, -1, -1) if value not in values)
    return ClassEncoding(values, dtype, nodata)


def read_class_encoding(raster: DatasetReader, legend: Legend) -> ClassEncoding:
    """Return the encoding of a map that was written for ``legend``."""
    return build_class_encoding(legend, raster.tags().get(ENCODING_TAG) == "codes")
