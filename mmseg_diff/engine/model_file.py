"""The plain data in a checkpoint from which a model can be rebuilt for mapping."""

import warnings
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmengine.runner.checkpoint import CheckpointLoader, load_from_local
from mmseg.registry import MODELS

from mmseg_diff.checkpoints import FORMAT, derive_inputs, read_checkpoint, read_stored_record
from mmseg_diff.engine.stock_checkpoint import (
    check_test_pipeline,
    read_stored_model_config,
)
from mmseg_diff.errors import FileError
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.models.record import RECORD_KEY, check_types, serialise_config
from mmseg_diff.models.segmentors.scene import SceneSegmentor
from mmseg_diff.tiling.settings import WindowSettings


def build_record(
    model_config: Any, metainfo: dict[str, Any], inputs: InputSpec | None = None
) -> dict[str, Any]:
    """Return the record that a checkpoint holds under ``RECORD_KEY``.

    Args:
        inputs: From a scene data set. By default, derived from the config and ``metainfo``.
    """
    record = {
        "format": FORMAT,
        "model": serialise_config(model_config),
        "classes": metainfo.get("classes"),
        "palette": metainfo.get("palette"),
        "pixel_metres": inputs and inputs.bands.pixel_metres,
    }
    return {**record, "inputs": inputs.to_dict() if inputs else derive_inputs(record)}


def read_record(checkpoint: dict[str, Any], path: str | Path) -> dict[str, Any] | None:
    """Return a checkpoint's record, migrated to the current format's keys, if it has a model."""
    record = read_stored_record(checkpoint, path)
    if record is None:  # A run without SceneHook writes none.
        config = read_stored_model_config(checkpoint)
        return config and build_record(config, checkpoint["meta"].get("dataset_meta", {}))
    model = record["model"]
    if record["format"] < 3 and "bands" in model:  # Those releases ignored these settings.
        model.pop("data_preprocessor", None)
        for key in (model.get("test_cfg") or {}).keys() - WindowSettings.__annotations__:
            del model["test_cfg"][key]
    return {"inputs": derive_inputs(record), **record}


@CheckpointLoader.register_scheme(prefixes=r"(?!.*://)")
def load_from_file(filename: str, map_location: Any) -> Any:
    """mmengine's loader of local files, which also passes a record on to ``SceneSegmentor``.

    mmseg's tools give a model only the ``state_dict`` and its ``_metadata``.
    """
    checkpoint = load_from_local(filename, map_location)
    if isinstance(checkpoint, dict) and (record := read_record(checkpoint, filename)):
        metadata = getattr(checkpoint["state_dict"], "_metadata", {})
        checkpoint["state_dict"] = state_dict = OrderedDict(checkpoint["state_dict"])
        root_metadata = {**metadata.get("", {}), RECORD_KEY: (record["model"], filename)}
        vars(state_dict)["_metadata"] = {**metadata, "": root_metadata}
    return checkpoint


@dataclass(frozen=True)
class TrainedModel:
    """A segmentor in evaluation mode, and the input that it was trained on."""

    segmentor: SceneSegmentor
    inputs: InputSpec


def load_model(
    path: str | Path, device: str | torch.device = "cpu", steps: int | None = None, **overrides: Any
) -> TrainedModel:
    """Rebuild a model from a checkpoint alone. ``overrides`` replace arguments of the segmentor."""
    checkpoint = read_checkpoint(path)
    record = read_record(checkpoint, path)
    if record is None or not record["classes"]:
        raise FileError(path, "is not a segmentation model. Pass the model.pth of a training run.")
    config = {**serialise_config(record["model"]), **overrides}
    if steps is not None:
        if "num_steps" not in config["decode_head"]:
            raise FileError(path, "is not a recursive model. Omit --steps.")
        config["decode_head"]["num_steps"] = steps
    check_types(config, path)
    with DefaultScope.overwrite_default_scope("mmseg"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*avg_non_ignore")  # Inference computes no loss.
        segmentor = revert_sync_batchnorm(MODELS.build(config))
    if not isinstance(segmentor, SceneSegmentor):
        raise FileError(
            path,
            f"holds a {config['type']}, but prediction requires a SceneSegmentor. Train it as one.",
        )
    check_test_pipeline(checkpoint, path, segmentor.bands.channels)
    try:
        segmentor.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise FileError(path, "has weights that do not fit its model. Copy it again.") from error
    return TrainedModel(segmentor.to(device).eval(), InputSpec.from_dict(**record["inputs"]))
