"""EXIF orientation, which GDAL ignores and which image viewers and annotation tools apply."""

import io
import struct
from typing import Any, BinaryIO

import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.geo.raster.windows import get_full_window

_ORIENTATION_TAG = 274
#: Whether to reverse the stored rows, to reverse the stored columns, and then to transpose.
_OPERATIONS = {
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


def read_orientation(raster: DatasetReader) -> int:
    """Return the EXIF orientation of a JPEG, TIFF, PNG or WebP file: 1 if it is stored upright."""
    try:
        if raster.driver == "JPEG":
            orientation = int(raster.get_tag_item("EXIF_Orientation") or 1)
        elif raster.driver in ("GTiff", "PNG", "WEBP"):
            with open(raster.name, "rb") as file:
                orientation = _parse_tiff_orientation(
                    file if raster.driver == "GTiff" else _read_exif_chunk(file, raster.driver)
                )
        else:
            return 1
    except (struct.error, ValueError, OverflowError):  # The EXIF data is absent or malformed.
        return 1
    return orientation if orientation in _OPERATIONS else 1


def _read_exif_chunk(file: BinaryIO, driver: str) -> BinaryIO:
    is_png = driver == "PNG"
    file.seek(8 if is_png else 12)
    while True:
        header = file.read(8)
        size, kind = (
            struct.unpack(">I4s", header) if is_png else struct.unpack("<4sI", header)[::-1]
        )
        if kind.upper() == b"EXIF":
            return io.BytesIO(file.read(min(size, 1 << 20)).removeprefix(b"Exif\0\0"))
        file.seek(size + (4 if is_png else size % 2), io.SEEK_CUR)


def _parse_tiff_orientation(file: BinaryIO) -> int:
    header = file.read(16)
    byte_order = "<" if header.startswith(b"II") else ">"
    is_big_tiff = struct.unpack_from(f"{byte_order}H", header, 2) == (43,)
    offset_format, count_format, entry_format = (
        struct.Struct(byte_order + fields)
        for fields in (("8xQ", "Q", "HH8x8s") if is_big_tiff else ("4xI", "H", "HH4x4s"))
    )
    file.seek(*offset_format.unpack_from(header))
    (entry_count,) = count_format.unpack(file.read(count_format.size))
    entries = file.read(min(entry_count, 1024) * entry_format.size)
    for tag, field_type, value in entry_format.iter_unpack(entries):
        if tag == _ORIENTATION_TAG:
            return struct.unpack_from(byte_order + ("I" if field_type == 4 else "H"), value)[0]
    return 1


class UprightRaster:
    """A view of a raster without a georeference, as its ``orientation`` displays it."""

    def __init__(self, stored: DatasetReader, orientation: int) -> None:
        self.stored, self.orientation = stored, orientation
        self._reverses_rows, self._reverses_columns, self._transposes = _OPERATIONS[orientation]
        self.shape = self.height, self.width = stored.shape[:: -1 if self._transposes else 1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stored, name)

    def __enter__(self) -> "UprightRaster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stored.close()

    def read(self, indexes: Any = None, **options: Any) -> np.ndarray:
        return self._orient(self.stored.read(indexes, **self._convert_options(**options)))

    def read_masks(self, indexes: Any = None, **options: Any) -> np.ndarray:
        return self._orient(self.stored.read_masks(indexes, **self._convert_options(**options)))

    def dataset_mask(self, **options: Any) -> np.ndarray:
        return self._orient(self.stored.dataset_mask(**self._convert_options(**options)))

    def _convert_options(
        self, window: Window | None = None, out_shape: tuple[int, ...] | None = None, **options: Any
    ) -> dict[str, Any]:
        window = (window or get_full_window(self.shape)).crop(*self.shape)
        left, top, width, height = window.flatten()
        if self._transposes:
            left, top, width, height = top, left, height, width
            out_shape = out_shape and (*out_shape[:-2], out_shape[-1], out_shape[-2])
        if self._reverses_rows:
            top = self.stored.height - top - height
        if self._reverses_columns:
            left = self.stored.width - left - width
        return {"window": Window(left, top, width, height), "out_shape": out_shape, **options}

    def _orient(self, values: np.ndarray) -> np.ndarray:
        values = values[..., :: -1 if self._reverses_rows else 1, :]
        values = values[..., :: -1 if self._reverses_columns else 1]
        return (values.swapaxes(-1, -2) if self._transposes else values).copy()
