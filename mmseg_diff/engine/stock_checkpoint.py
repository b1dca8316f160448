"""The config that mmengine stores as text in every checkpoint, parsed and never executed.

It describes the model of a run that had no ``SceneHook``, and so wrote no record.
"""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from mmseg_diff.errors import FileError, InputError
from mmseg_diff.models.stock_settings import resolve_input_settings
from mmseg_diff.zoo import walk_dicts

_PARSED_KEYS = ("model", "data_preprocessor", "test_dataloader", "val_dataloader")
_SEGMENTOR_TYPES = ("SceneSegmentor", "DiffusionSegmentor")
# These leave pixel values as OpenCV decodes them.
_REPRODUCIBLE_TRANSFORMS = (
    *("LoadImageFromFile", "LoadAnnotations", "PackSegInputs"),
    *("Resize", "ResizeToMultiple", "ResizeShortestEdge", "Pad"),
)
# load_model reads both the model and the test pipeline from one text.
_parse_source = lru_cache(maxsize=1)(ast.parse)


def get_model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``model`` with a top-level ``data_preprocessor`` and the ``bands`` that it implies."""
    model = dict(config["model"])
    if config.get("data_preprocessor") is not None:  # mmengine's runner applies the same default.
        model.setdefault("data_preprocessor", config["data_preprocessor"])
    if not model.get("bands") and (model.get("data_preprocessor") or {}).get("mean"):
        with suppress(InputError):  # A segmentor reports unsupported settings when it is built.
            model["bands"] = asdict(resolve_input_settings(None, model["data_preprocessor"])[0])
    return model


def read_stored_model_config(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the stored config of one of our segmentors, or None for any other model."""
    config = _parse_stored_config(checkpoint)
    is_supported = _get_type_name(config.get("model")) in _SEGMENTOR_TYPES
    return get_model_config(config) if is_supported else None


def check_test_pipeline(checkpoint: Mapping[str, Any], path: str | Path, band_count: int) -> None:
    """Raise if the stored test pipeline yields pixel values that ``SceneReader`` does not."""
    steps = _get_test_pipeline(_parse_stored_config(checkpoint))
    if any(
        part.get("_scope_") == "mmseg_diff" or _get_type_name(part) == "PackScene"
        for part in walk_dicts(steps)
    ):
        return
    for step in steps:
        if (type_name := _get_type_name(step)) == "LoadImageFromFile":
            # Three bands are assumed to load as BGR, and any other count in file order.
            loads_bgr = step.get("imdecode_backend") != "tifffile" and band_count > 1
            is_reproducible = loads_bgr == (band_count == 3)
        elif type_name == "LoadSingleRSImageFromFile":
            is_reproducible = band_count != 3
        else:
            is_reproducible = type_name in _REPRODUCIBLE_TRANSFORMS
        if not is_reproducible:
            raise FileError(
                path,
                f"was tested with the transform {step}, whose band order or values "
                "mmseg-diff cannot reproduce. Use mmseg's inference_model, or train on a config "
                "from mmseg-diff init.",
            )


def _get_test_pipeline(config: Mapping[str, Any]) -> list[Any]:
    for key in ("test_dataloader", "val_dataloader"):
        match config.get(key):
            case {"dataset": {"pipeline": [*steps]}}:
                return steps
    return []


def _parse_stored_config(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of ``_PARSED_KEYS``, or an empty dict if the text is not a config."""
    try:
        return {
            target.id: _convert_node(statement.value)
            for statement in _parse_source(checkpoint["meta"]["cfg"]).body
            if isinstance(statement, ast.Assign)
            if isinstance(target := statement.targets[0], ast.Name) and target.id in _PARSED_KEYS
        }
    except (KeyError, TypeError, SyntaxError, ValueError, RecursionError, MemoryError):
        return {}


def _get_type_name(config: Any) -> str | None:
    """Return the last component of ``type``. mmengine writes a class as its dotted name."""
    return str(config.get("type")).rpartition(".")[2] if isinstance(config, dict) else None


def _convert_node(node: ast.expr) -> Any:
    """Return the plain data of an expression. A class becomes its name, and code its text."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=arguments, keywords=keywords):
            options = {keyword.arg: _convert_node(keyword.value) for keyword in keywords}
            return dict(*map(_convert_node, arguments)) | options
        case ast.Call(func=ast.Name(id="range"), args=arguments):
            return range(*map(_convert_node, arguments))
        case ast.Dict(keys=keys, values=values):
            return {
                key and _convert_node(key): _convert_node(value)
                for key, value in zip(keys, values, strict=True)
            }
        case ast.List(elts=items):
            return [_convert_node(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_convert_node(item) for item in items)
        case ast.Attribute(attr=name):
            return name
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)
