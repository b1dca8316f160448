"""Describing a model file without building its network."""

import json
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from mmseg_diff.checkpoints import SCORES_KEY, derive_inputs, read_checkpoint, read_stored_record
from mmseg_diff.errors import FileError
from mmseg_diff.evaluation.scores import summarise_report
from mmseg_diff.files import PathLike
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import Legend


@dataclass(frozen=True)
class ModelInfo:
    """What a model expects, and how it scored.

    Attributes:
        format: The version of the model file's format.
        window: The height and width of the training crops.
        network: The type of each part, by its key in the config.
        steps: The number of denoising steps, or None for a model that does not denoise.
        weight_count: The number of stored values, with the statistics of normalisation layers.
        iterations: The training iterations, if the file records them.
        scores: The validation scores, with the keys of ``metrics.json``, or None.
        scores_path: The file that ``scores`` were read from.
    """

    format: int
    bands: Bands
    legend: Legend
    window: tuple[int, ...]
    network: dict[str, str]
    steps: int | None
    weight_count: int
    iterations: int | None
    scores: dict[str, Any] | None
    scores_path: Path | None


def info(model: PathLike) -> ModelInfo:
    """Read a model file's description. A model with custom parts needs none of their modules."""
    path = Path(model)
    checkpoint = read_checkpoint(path)
    record = read_stored_record(checkpoint, path)
    if record is None:  # Only a run without SceneHook needs mmseg, which is slow to import.
        import_module("mmseg_diff.plugin")
        record = import_module("mmseg_diff.engine.model_file").read_record(checkpoint, path)
    weights = checkpoint["state_dict"]
    if not (record and record["classes"] and "window_size" in weights):
        raise FileError(path, "is not a segmentation model. Pass the model.pth of a training run.")
    inputs = InputSpec.from_dict(**record.get("inputs") or derive_inputs(record))
    assert inputs.legend is not None
    config, scores, scores_path = record["model"], record.get(SCORES_KEY), path
    if scores is None and path.name == "model.pth":
        scores_path = path.with_name("metrics.json")
        scores = _read_run_scores(scores_path, inputs.legend)
    return ModelInfo(
        format=record["format"],
        bands=inputs.bands,
        legend=inputs.legend,
        window=tuple(weights["window_size"].tolist()),
        network=_list_part_types(config),
        steps=_get_head_config(config).get("num_steps"),
        weight_count=sum(w.numel() for w in weights.values() if w.is_floating_point()),
        iterations=checkpoint.get("meta", {}).get("iter"),
        scores=scores,
        scores_path=scores and scores_path,
    )


def _get_head_config(config: dict[str, Any]) -> dict[str, Any]:
    head = config.get("decode_head") or {}
    return head if isinstance(head, dict) else head[-1]  # A cascade lists several heads.


def _list_part_types(config: dict[str, Any]) -> dict[str, str]:
    head = _get_head_config(config)
    parts = {
        "segmentor": config,
        "backbone": config.get("backbone"),
        "neck": config.get("neck"),
        "decode_head": head,
        "denoiser": head.get("denoiser"),
    }
    return {
        key: f"{part['type']} ({part['model_name']})" if "model_name" in part else part["type"]
        for key, part in parts.items()
        if isinstance(part, dict) and "type" in part
    }


def _read_run_scores(path: Path, legend: Legend) -> dict[str, Any] | None:
    """Model files before format 3 hold no scores, but their work directory does."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        report = json.loads(path.read_text("utf-8"))
        if tuple(report["per_class"]) == legend.classes:
            return summarise_report(report)
    return None
