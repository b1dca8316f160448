"""Reading checkpoints without running code from them."""

import os
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from mmseg_diff.errors import FileError, InputError

#: The current version of the model file's format.
FORMAT = 3
#: The key of the validation scores in a record.
SCORES_KEY = "validation"


class _DiscardedObject:
    """A placeholder for the log history in mmengine's checkpoints, which is never used."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _list_safe_globals() -> list[Any]:
    reconstruct_array, reconstruct_scalar = (
        np.empty(0).__reduce__()[0],
        np.float64(0).__reduce__()[0],
    )
    return [
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
        *(
            (reconstruct_array, f"numpy.{core}.multiarray._reconstruct")
            for core in ("core", "_core")
        ),
        *((reconstruct_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        (_DiscardedObject, "mmengine.logging.history_buffer.HistoryBuffer"),
        (_DiscardedObject, "builtins.getattr"),
    ]


@contextmanager
def restrict_to_plain_data(name: str | Path) -> Iterator[None]:
    """Force ``weights_only`` in every ``torch.load``. mmengine's falls back on pickle.

    Args:
        name: The checkpoint's ``Path``, or a description of it, for the error message.
    """
    environment = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    try:
        with (
            patch.dict(os.environ, environment),
            torch.serialization.safe_globals(_list_safe_globals()),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            yield
    except pickle.UnpicklingError as error:
        reason = (
            "is not a checkpoint of tensors and plain data, and loading it could run code. "
            "Pass a model.pth or iter_N.pth that training wrote."
        )
        if isinstance(name, Path):
            raise FileError(name, reason) from error
        raise InputError(f"{name} {reason}") from error


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise FileError(path, "does not exist. Check the path.")
    with restrict_to_plain_data(Path(path)):
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
            raise FileError(path, "is truncated or is not a checkpoint. Copy it again.") from error
    if not isinstance(checkpoint, dict):
        raise FileError(path, "holds no weights. Pass a checkpoint that training wrote.")
    return checkpoint if "state_dict" in checkpoint else {"state_dict": checkpoint}


def read_stored_record(checkpoint: dict[str, Any], path: str | Path) -> dict[str, Any] | None:
    """Return the record as it was written, or raise if a later release wrote it."""
    if (record := checkpoint.get("mmseg_diff")) is None:
        return None
    if record.get("format") not in range(1, FORMAT + 1):
        raise FileError(
            path,
            f"has the model format {record.get('format')}, and this release reads up to "
            f"{FORMAT}. Upgrade mmseg_diff.",
        )
    return record


def derive_inputs(record: dict[str, Any]) -> Any:
    """Return the ``inputs`` of a record that has none, as those before format 3 do."""
    bands = record["model"].get("bands")
    legend = record["classes"] and {"classes": record["classes"], "palette": record["palette"]}
    return bands and {"bands": {"pixel_metres": record["pixel_metres"], **bands}, "legend": legend}
