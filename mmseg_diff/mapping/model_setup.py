"""A trained model, set up for mapping with a user's options."""

import hashlib
import logging
import os
from collections.abc import Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from mmseg_diff.engine.hardware import describe_unusable_gpu
from mmseg_diff.engine.model_file import TrainedModel, load_model
from mmseg_diff.errors import FileError, InputError
from mmseg_diff.files import PathLike
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.raster.urls import parse_path
from mmseg_diff.imports import import_user_modules
from mmseg_diff.mapping.inputs import HeightSources
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.scene import SceneSegmentor

logger = logging.getLogger(__name__)


type Model = PathLike | TrainedModel | torch.nn.Module


@dataclass(frozen=True)
class ModelSetup:
    """``bands`` describes the files to map. ``heights`` is None if the model takes none.

    Attributes:
        band_indexes: The user's choice of the images' bands.
        model_paths: The files that the model was loaded from.
    """

    predictor: WindowPredictor
    bands: Bands
    legend: Legend
    heights: HeightSources | None
    height_paths: list[Path]
    band_indexes: tuple[int, ...] | None
    model_paths: list[Path]

    def compute_digest(self) -> str:
        """Identify the model and its input. A file and the model loaded from it are the same."""
        segmentor: Any = self.predictor.model
        windows = replace(segmentor.test_cfg, batch_size=None)
        step_count = getattr(segmentor.decode_head, "num_steps", None)
        settings = [self.bands, self.legend, self.band_indexes, windows, step_count]
        digest = hashlib.sha256(ascii(settings).encode())
        for tensor in segmentor.state_dict().values():
            digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()


def load_trained_model(
    path: PathLike,
    *,
    device: str | None = None,
    steps: int | None = None,
    imports: Sequence[str] = (),
) -> TrainedModel:
    """Load a ``model.pth`` once, for many calls of ``predict``, whose options these are."""
    import_user_modules(imports)
    return load_model(Path(path), _choose_device(device), steps)


def set_up_model(
    model: Model,
    dsm: PathLike | None = None,
    *,
    dtm: PathLike | None = None,
    bands: Sequence[int] | None = None,
    flips: bool = False,
    steps: int | None = None,
    samples: int = 1,
    height: str | None = None,
    dsm_scale: float | None = None,
    native_pixels: bool = False,
    batch_size: int | None = None,
    device: str | None = None,
    imports: Sequence[str] = (),
) -> ModelSetup:
    """The arguments are those of ``apis.predict``."""
    if isinstance(model, str | os.PathLike):
        trained_model = load_trained_model(model, device=device, steps=steps, imports=imports)
        name, model_paths = str(model), [Path(model), *map(Path, imports)]
    else:
        trained_model, name, model_paths = _adopt_model(model, device, steps), "The model", []
    segmentor, legend = trained_model.segmentor, trained_model.inputs.legend
    assert legend is not None
    band_indexes = _check_band_indexes(bands, trained_model.inputs.bands.optical)
    if batch_size:
        segmentor = copy(segmentor)  # It shares the weights, and leaves the caller's settings.
        segmentor.test_cfg = replace(segmentor.test_cfg, batch_size=batch_size)
    model_bands = trained_model.inputs.bands
    if model_bands.height and height:
        model_bands = replace(model_bands, height=height, dsm_kind=height)
    if model_bands.height and dsm_scale is not None:
        model_bands = replace(model_bands, dsm_scale=dsm_scale)
    model_bands = replace(model_bands, pixel_metres=None) if native_pixels else model_bands
    without_height = isinstance(dsm, str) and dsm.lower() == "none"
    if without_height and model_bands.height and not model_bands.height_optional:
        raise FileError(
            name,
            "was trained with height on every crop, and cannot map without it. Pass a DSM, or "
            "train again from a config that mmseg-diff init writes for its default model.",
        )
    height_paths = [
        parse_path(path) if path and not without_height else None for path in (dsm, dtm)
    ]
    heights = HeightSources(height_paths[0], height_paths[1], without_height)
    for unused_path in () if model_bands.height else filter(None, height_paths):
        logger.warning("%s was trained without heights, so %s is not used.", name, unused_path)
    predictor = WindowPredictor(segmentor, flips, samples)
    return ModelSetup(
        predictor,
        model_bands,
        legend,
        heights if model_bands.height else None,
        heights.list_paths(),
        band_indexes,
        model_paths,
    )


def _adopt_model(model: object, device: str | None, steps: int | None) -> TrainedModel:
    """Accept the result of ``load_trained_model``, or of mmseg's ``init_model``."""
    if isinstance(model, SceneSegmentor) and (meta := getattr(model, "dataset_meta", None)):
        legend = getattr(model, "cfg", {}).get("legend")
        if not legend or list(legend["classes"]) != list(meta["classes"]):
            legend = {"classes": meta["classes"], "palette": meta.get("palette")}
        model = TrainedModel(model, InputSpec.from_dict(asdict(model.bands), legend))
    if not isinstance(model, TrainedModel):
        raise InputError(
            f"model is a {type(model).__name__}. Pass the path of a model.pth, the result of "
            "apis.load_model, or that of mmseg's init_model for a config from mmseg-diff init."
        )
    if model.segmentor.training:
        raise InputError("model is in training mode. Call its eval() first.")
    if steps is not None:
        raise InputError("steps cannot change a loaded model. Pass it to apis.load_model.")
    if device and torch.empty(0, device=_choose_device(device)).device != model.segmentor.device:
        raise InputError(
            f"device is {device!r}, but model is on {model.segmentor.device}. Pass device to "
            "apis.load_model."
        )
    return model


def _check_band_indexes(indexes: Sequence[int] | None, count: int) -> tuple[int, ...] | None:
    if indexes is None:
        return None
    if len(indexes) != count or not all(isinstance(i, Integral) and i >= 1 for i in indexes):
        raise InputError(
            f"--bands is {list(indexes)}, and the model has {count} optical bands. Give the "
            "image's band number for each of them, counting from 1."
        )
    return tuple(map(int, indexes))


def _choose_device(device: str | None) -> str:
    if device is None and (problem := describe_unusable_gpu()):
        logger.warning("Mapping on the CPU, because %s", problem)
    elif device is None and torch.cuda.is_available():
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {device!r} is not available. Try --device cpu.") from error
    return device or "cpu"
