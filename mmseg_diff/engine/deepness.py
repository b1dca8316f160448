"""The input and metadata that the Deepness plugin for QGIS expects of an ONNX model.

Deepness passes the layer's first bands in a fixed square tile, divided by 255 whatever their type.
It then takes the argmax over the output's channels.
"""

import json
import logging
import math

import torch
from torch import Tensor, nn

from mmseg_diff.errors import FileError, InputError
from mmseg_diff.files import PathLike
from mmseg_diff.geo.band_order import format_band_names
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.inputs import InputSpec

logger = logging.getLogger(__name__)

# Deepness installs ONNX Runtime 1.17 or older, which refuses the IR version that torch writes.
IR_VERSION, OPSET_VERSION = 8, 18
# Deepness keeps only the centre of each tile and blends nothing, so more overlap gains little.
_MAX_OVERLAP = 0.5


class DeepnessInput(nn.Module):
    """Converts a Deepness tile to a model's input. An optional height is passed as missing.

    Attributes:
        channel_count: The bands of the tile, which include excluded ones before the last used one.
    """

    def __init__(self, bands: Bands) -> None:
        super().__init__()
        excluded = bands.excluded or ()
        indices = (i for i in range(bands.optical + len(excluded)) if i + 1 not in excluded)
        self._indices, self._has_height = list(indices)[: bands.optical], bool(bands.height)
        self.channel_count = self._indices[-1] + 1

    def forward(self, tile: Tensor) -> Tensor:
        pixels = 255 * tile[:, self._indices]
        if self._has_height:
            pixels = torch.cat([pixels, torch.full_like(pixels[:, :1], torch.nan)], 1)
        return pixels


def build_metadata(
    path: PathLike, inputs: InputSpec, tile_size: int, overlap: float, pixel_size: float | None
) -> dict[str, str]:
    """Return the plugin's settings, or raise if it cannot run the model at ``path``.

    Args:
        pixel_size: In metres. It overrides the model's.
    """
    bands = inputs.bands
    assert inputs.legend is not None
    if bands.height and not bands.height_optional:
        raise FileError(
            path,
            "requires height, and Deepness reads only one image layer. Map with predict, or train "
            "a model with mmseg-diff init --height none or with bands.height_optional=True.",
        )
    if pixel_size is not None and not 0 < pixel_size < math.inf:
        raise InputError(f"--pixel-size is {pixel_size}. Use a positive number of metres.")
    if not (pixel_metres := pixel_size or bands.pixel_metres):
        raise FileError(
            path,
            "has no pixel size, and Deepness resamples every image to one. Pass the ground size "
            "of a training pixel with --pixel-size METRES.",
        )
    if bands.height:
        logger.warning("Deepness reads no DSM, so the exported model maps from the image alone.")
    names = f" ({format_band_names(bands.names)})" if bands.names else ""
    logger.info(
        f"Deepness neither reorders nor checks bands. Give it a layer with the same {bands.dtype} "
        f"bands{names} as the training images."
    )
    channel_count = DeepnessInput(bands).channel_count
    settings = {
        "model_type": "Segmentor",
        "class_names": dict(enumerate(inputs.legend.classes)),
        "resolution": round(100 * pixel_metres, 4),
        "tile_size": tile_size,
        "tiles_overlap": round(100 * min(overlap, _MAX_OVERLAP)),
        "seg_thresh": 0,
        "seg_small_segment": 0,  # It turns the median filter off.
        # Older releases of the plugin do not standardise, so the graph does.
        "standardization_mean": [0] * channel_count,
        "standardization_std": [1] * channel_count,
    }
    return {key: json.dumps(value) for key, value in settings.items()}
