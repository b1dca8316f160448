"""Loading a checkpoint's weights into a model that was built from a config."""

from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from torch import Tensor, nn

from mmseg_diff.engine.model_file import read_record
from mmseg_diff.errors import FileError
from mmseg_diff.models.record_merge import check_bands
from mmseg_diff.models.segmentors.rebuilding import ShapeMismatchError
from mmseg_diff.models.segmentors.scene import SceneSegmentor
from mmseg_diff.models.stems import resize_input_channels


def load_exact_weights(
    model: nn.Module, checkpoint: dict[str, Any], path: str | Path, metainfo: dict[str, Any]
) -> None:
    """Load for testing or resuming, and raise on a mismatch, which mmengine only logs."""
    remedy = "Use the config that it was trained with."
    if record := read_record(checkpoint, path):
        stored_classes, expected_classes = record["classes"], metainfo.get("classes")
        if stored_classes and expected_classes and len(stored_classes) != len(expected_classes):
            raise FileError(
                path,
                f"has the classes {stored_classes}, and the config {expected_classes}. {remedy}",
            )
        check_bands(getattr(model, "bands", None), record["model"], path)
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        detail = str(error).splitlines()[-1].strip()[:160]
        if isinstance(error, ShapeMismatchError):
            detail = f"{error.args[0]} has another shape"
        raise FileError(path, f"does not fit the config's model ({detail}). {remedy}") from error


def load_matching_weights(model: nn.Module, checkpoint: dict[str, Any], path: str | Path) -> None:
    """Load the tensors of equal name and shape, and resize stems for a height channel."""
    record = read_record(checkpoint, path)
    model_weights, stored_weights = model.state_dict(), checkpoint["state_dict"]
    if isinstance(model, SceneSegmentor):
        bands = record and record["model"].get("bands")
        if not bands or len(bands["mean"]) == model.bands.optical:
            stored_weights = {**stored_weights, **_resize_stems(model, stored_weights)}
    matching_weights = {
        key: tensor
        for key, tensor in stored_weights.items()
        if key in model_weights and model_weights[key].shape == tensor.shape
    }
    backbone_keys = [key for key in model_weights if key.startswith("backbone.")] or list(
        model_weights
    )
    if sum(key in matching_weights for key in backbone_keys) < len(backbone_keys) / 2:
        raise FileError(
            path,
            "matches fewer than half of the backbone tensors of the config's model. "
            "Pass a checkpoint and a config of the same model.",
        )
    model.load_state_dict(matching_weights, strict=False)
    print_log(
        f"Loaded {len(matching_weights)} of {len(model_weights)} tensors from {path}.", "current"
    )


def _resize_stems(model: SceneSegmentor, stored_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the stored stem kernels that fit once a height channel is added or removed."""
    channel_counts = {model.bands.optical, model.bands.optical + 1}
    return {
        name: resize_input_channels(stored_weights[name], kernel.shape[1])
        for name, kernel in model.backbone.state_dict(prefix="backbone.").items()
        if name in stored_weights and stored_weights[name].ndim == kernel.ndim == 4
        if {stored_weights[name].shape[1], kernel.shape[1]} == channel_counts
    }
