"""The arguments that a backbone, neck or head receives, by its constructor's parameter names.

``in_channels`` is a backbone's channel count, and for a later part the ``feature_channels`` of the
part before it. ``optical_bands`` is the number of channels that are not height. ``with_height``
tells whether there is height, and a neck with this parameter gets it as a second argument.
"""

from collections.abc import Mapping, Sequence
from inspect import signature
from typing import Any

from mmseg.registry import MODELS

from mmseg_diff.geo.bands import Bands
from mmseg_diff.models.stems import get_channel_argument


def list_part_parameters(config: Mapping[str, Any] | None) -> list[str]:
    """Return the constructor's parameter names. The registry reports an unknown type later."""
    part_class = _get_part_class(config) if config else None
    return list(signature(part_class).parameters) if part_class else []


def configure_part(
    config: Mapping[str, Any], bands: Bands, widths: Sequence[int] | None = None
) -> dict[str, Any]:
    """Return ``config`` with the arguments that its part declares, and ``widths`` as a default."""
    values = {"optical_bands": bands.optical, "with_height": bands.height is not None}
    declared = {name: values[name] for name in list_part_parameters(config) if name in values}
    return {**({"in_channels": list(widths)} if widths else {}), **config, **declared}


def configure_backbone(config: dict[str, Any], bands: Bands, channel_count: int) -> dict[str, Any]:
    """Set the arguments of a backbone in ``config``, and return it."""
    # BiSeNetV1, ICNet and STDC pass the image on to an inner backbone.
    for part in filter(None, (config, config.get("backbone_cfg"))):
        part.update(configure_part(part, bands))
        if argument := get_channel_argument(_get_part_class(part)):
            part[argument] = channel_count
    return config


def _get_part_class(config: Mapping[str, Any]) -> type | None:
    return MODELS.get(config["type"]) if isinstance(config["type"], str) else config["type"]
