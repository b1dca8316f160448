"""Input size limits, which are checked before memory is allocated."""

from collections.abc import Sequence
from pathlib import Path

from mmseg_diff.errors import ConfigError, FileError

MAX_CLASSES = 250
MAX_BANDS = 512
MAX_RASTER_SIDE = 1_000_000
MAX_WINDOW = 8192
MAX_STEPS = 4096
#: For the jobs that hold a scene in memory, which are all but ``predict``.
MAX_IN_MEMORY_PIXELS = 1_000_000_000


def check_window(size: Sequence[int], key: str) -> None:
    if not 16 <= min(size) <= max(size) <= MAX_WINDOW:
        raise ConfigError(key, f"is {size[0]} x {size[1]}. Use 16 to {MAX_WINDOW} px a side.")


def check_in_memory_size(path: Path, pixel_count: int) -> None:
    if pixel_count > MAX_IN_MEMORY_PIXELS:
        raise FileError(
            path,
            f"has {pixel_count:,} px to score, and the limit is {MAX_IN_MEMORY_PIXELS:,}. "
            "Cut it into tiles with gdal_retile. mmseg-diff predict can map it whole.",
        )
