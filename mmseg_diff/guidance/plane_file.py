"""A scene's planes on disk, so that windows of them can be read in any order in bounded memory."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from mmseg_diff.files import translate_storage_errors


class PlaneFile:
    """A (channels, H, W) array of float16 in a nameless file, which is deleted when it is closed.

    A memory map would end the process with SIGBUS on a full disk.
    """

    def __init__(self, channel_count: int, shape: Sequence[int], directory: Path) -> None:
        self._channel_count, self._width, self._directory = channel_count, shape[1], directory
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115

    def _seek(self, row: int, column: int) -> None:
        self._file.seek((row * self._width + column) * self._channel_count * 2)

    def write(self, planes: np.ndarray, rows: slice, columns: slice) -> None:
        # torch converts and transposes several times faster than NumPy.
        lines = torch.from_numpy(planes).half().permute(1, 2, 0).contiguous().numpy()
        with translate_storage_errors(self._directory):
            for row, line in enumerate(lines, rows.start):
                self._seek(row, columns.start)
                self._file.write(line)
            self._file.flush()

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        """Return float32 (channels, h, w)."""
        shape = rows.stop - rows.start, columns.stop - columns.start, self._channel_count
        lines = np.empty(shape, np.float16)
        for row, line in enumerate(lines, rows.start):
            self._seek(row, columns.start)
            self._file.readinto(line)
        return torch.from_numpy(lines).permute(2, 0, 1).contiguous().float().numpy()

    def close(self) -> None:
        self._file.raw.close()  # A buffer that a full disk refused is not flushed again.
