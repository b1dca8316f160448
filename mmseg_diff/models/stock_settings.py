"""Translation of a stock config's ``SegDataPreProcessor`` and ``test_cfg`` to our settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isclose, lcm
from typing import Any

from mmseg_diff.errors import ConfigError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.legend import IGNORE

_SUPPORTED_KEYS = {
    *("type", "_scope_", "mean", "std", "bgr_to_rgb", "rgb_to_bgr"),
    *("size", "size_divisor", "pad_val", "seg_pad_val", "test_cfg"),
}
# mmseg's test pipelines yield images of up to 4 times the training crop's side.
_WHOLE_IMAGE_SPAN = 4


@dataclass(frozen=True)
class StockSettings:
    """The settings of a ``SegDataPreProcessor`` that :class:`Bands` does not hold.

    Attributes:
        network_takes_bgr: The network's input is the three bands in reverse file order.
        size: The minimum (height, width) of a training batch.
        pad_value: The value of padded pixels after standardisation.
    """

    network_takes_bgr: bool = False
    size: tuple[int, ...] | None = None
    size_divisor: int = 1
    pad_value: float = 0.0
    label_pad_value: int = IGNORE


def resolve_input_settings(
    bands: Mapping[str, Any] | None, preprocessor: Mapping[str, Any] | None
) -> tuple[Bands, StockSettings | None]:
    """Combine a segmentor's ``bands`` and ``data_preprocessor``, of which one may be None."""
    if preprocessor is None:
        if bands is None:
            raise ConfigError(
                "model",
                "has neither bands nor data_preprocessor. Set model.bands="
                "dict(mean=..., std=...), or set model.data_preprocessor to a SegDataPreProcessor.",
            )
        return Bands(**bands), None
    _check_supported(preprocessor)
    mean, std = preprocessor.get("mean"), preprocessor.get("std")
    if (mean is None) != (std is None):
        raise ConfigError(
            "data_preprocessor", f"has mean={mean} and std={std}. Set both or neither."
        )
    if bands is not None and mean is None:
        resolved = Bands(**bands)
        takes_bgr = preprocessor.get("bgr_to_rgb") is False and not preprocessor.get("rgb_to_bgr")
        takes_bgr = takes_bgr and resolved.channels == 3 and not resolved.height
    else:
        mean, std = mean or (0.0,) * 3, std or (1.0,) * 3
        swaps_channels = preprocessor.get("bgr_to_rgb") or preprocessor.get("rgb_to_bgr")
        # OpenCV loads three bands as BGR, and mean and std are in the network's order.
        takes_bgr = not swaps_channels and len(mean) == 3 and not (bands or {}).get("height")
        resolved = Bands(mean[::-1], std[::-1]) if takes_bgr else Bands(mean, std)
        if bands is not None:
            resolved, implied = Bands(**bands), resolved
            _check_agreement(resolved, implied, takes_bgr)
    test_divisor = (preprocessor.get("test_cfg") or {}).get("size_divisor")
    return resolved, StockSettings(
        network_takes_bgr=takes_bgr,
        size=tuple(preprocessor.get("size") or ()) or None,
        size_divisor=lcm(preprocessor.get("size_divisor") or 1, test_divisor or 1),
        pad_value=float(preprocessor.get("pad_val", 0)),
        label_pad_value=preprocessor.get("seg_pad_val", IGNORE),
    )


def translate_test_config(test_config: Mapping[str, Any] | None) -> Any:
    """Give ``mode="whole"`` mmseg's meaning: one pass over an image at its own resolution."""
    if not test_config or test_config.get("mode") != "whole":
        return test_config
    ignored_keys = ("mode", "crop_size", "stride")  # mmseg reads the last two in slide mode only.
    settings = {key: value for key, value in test_config.items() if key not in ignored_keys}
    return {"span": _WHOLE_IMAGE_SPAN, **settings}


def _check_supported(preprocessor: Mapping[str, Any]) -> None:
    preprocessor_type = preprocessor.get("type", "SegDataPreProcessor")
    if (
        getattr(preprocessor_type, "__name__", preprocessor_type).rpartition(".")[2]
        != "SegDataPreProcessor"
    ):
        raise ConfigError(
            "data_preprocessor.type",
            f"is {preprocessor_type!r}, but this model supports only "
            "SegDataPreProcessor. Use that, or remove data_preprocessor and set model.bands.",
        )
    unsupported = [
        key for key, value in preprocessor.items() if key not in _SUPPORTED_KEYS and value
    ]
    if (preprocessor.get("test_cfg") or {}).get("size"):
        unsupported.append("test_cfg.size")
    if unsupported:
        raise ConfigError(
            f"data_preprocessor.{unsupported[0]}",
            "is not supported by this model. Remove it. "
            "model.test_cfg.crop_size sets the window size at inference.",
        )


def _check_agreement(bands: Bands, implied: Bands, takes_bgr: bool) -> None:
    pairs = zip((*bands.mean, *bands.std), (*implied.mean, *implied.std), strict=False)
    if bands.optical != implied.optical or not all(isclose(a, b, rel_tol=1e-6) for a, b in pairs):
        order_note = " (reversed to file order, because bgr_to_rgb is False)" * takes_bgr
        raise ConfigError(
            "model.bands",
            f"has mean={bands.mean} and std={bands.std}, but data_preprocessor has "
            f"mean={implied.mean} and std={implied.std}{order_note}. Remove model.bands, or set "
            "model.data_preprocessor=None, which also overrides one at the top level.",
        )
