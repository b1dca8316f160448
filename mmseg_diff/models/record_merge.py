"""Combining the network that a checkpoint describes with the run settings of a config.

A user's config inherits from a shipped one, which changes between releases, and it lacks the
``--cfg-options`` of training. It therefore cannot say what network a checkpoint holds.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.logging import print_log

from mmseg_diff import config_path
from mmseg_diff.errors import FileError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.models.record import check_types, is_training_key, serialise_config
from mmseg_diff.zoo import MODEL_BASES

# These describe the data or the machine, and always come from the config.
_CONFIG_KEYS = ("bands", "data_preprocessor", "num_classes", "pretrained", "tuned", "compile")
# These change no tensor's shape. The config's value applies, unless it is the shipped default.
_RUN_SETTINGS = (
    *("test_cfg", "num_steps", "train_steps", "order", "mse_weight", "update_each_stage"),
    *("drop_path_rate", "dropout_ratio", "frozen_stages", "norm_eval", "with_cp"),
)

type KeyPath = tuple[Any, ...]


def merge_record(
    config: Mapping[str, Any],
    stored: Mapping[str, Any],
    path: str | Path,
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the model config to build for the checkpoint at ``path``.

    Args:
        config: The ``model`` of the user's config.
        stored: The ``model`` of the checkpoint's record.
        overrides: ``--cfg-options`` without their ``model.`` prefix, which are applied last.
    """
    stored = serialise_config(stored)
    check_types(stored, path, serialise_config(config))
    merged = Config(_merge_values(config, stored, (), config), format_python_code=False)
    if "decode_head" in merged and "num_classes" in config.get("decode_head", ()):
        merged.decode_head.num_classes = config["decode_head"]["num_classes"]
    merged.merge_from_dict(deepcopy(dict(overrides or {})))
    result = merged.to_dict()
    config_values, merged_values = _get_network_values(config), _get_network_values(result)
    changes = [
        f"{'.'.join(map(str, key))}={merged_values.get(key)!r} (config: {config_values.get(key)!r})"
        for key in _list_changed_keys(config_values, merged_values)
    ]
    if changes and os.environ.get("RANK", "0") == "0":
        message = f"{path} describes a model with {', '.join(changes)}."
        print_log(message, "current", logging.WARNING)
    return result


def _merge_values(config: Any, stored: Any, key_path: KeyPath, root_config: Any) -> Any:
    if not list_differences(config, stored):
        return config
    if key_path == ("test_cfg",):
        config, stored = config or {}, stored or {}
    if _is_list_of_parts(config) and _is_list_of_parts(stored) and len(config) == len(stored):
        return [
            _merge_values(*pair, (*key_path, index), root_config)
            for index, pair in enumerate(zip(config, stored, strict=True))
        ]
    if not (isinstance(config, dict) and isinstance(stored, dict)):
        if not set(key_path) & set(_RUN_SETTINGS):
            return stored
        defaults = [
            model.get(key_path) for model in _load_shipped_variants(identify_model(root_config))
        ]
        return stored if _convert_tuples(config) in defaults else config
    if key_path and list_differences(config.get("type"), stored.get("type")):
        return stored
    merged = {}
    for key in {**stored, **config}:
        if key in _CONFIG_KEYS or is_training_key(key):
            if key in config:
                merged[key] = config[key]
            continue
        value = _merge_values(config.get(key), stored.get(key), (*key_path, key), root_config)
        if value is not None or key in stored:
            merged[key] = value
    return merged


def _is_list_of_parts(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value)


def _flatten_config(config: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each value that describes the network. None is the same as a missing key."""
    if (isinstance(config, dict) and config) or _is_list_of_parts(config):
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            if key not in _CONFIG_KEYS:
                yield from _flatten_config(value, (*key_path, key))
    elif config is not None:
        yield key_path, _convert_tuples(config)


def _convert_tuples(value: Any) -> Any:
    return [_convert_tuples(item) for item in value] if isinstance(value, list | tuple) else value


def list_differences(first: Any, second: Any) -> list[KeyPath]:
    """Return the paths of the values in which two configs describe different networks."""
    return _list_changed_keys(_get_network_values(first), _get_network_values(second))


def _get_network_values(config: Any) -> dict[KeyPath, Any]:
    return dict(_flatten_config(serialise_config(config)))


def _list_changed_keys(first: dict[KeyPath, Any], second: dict[KeyPath, Any]) -> list[KeyPath]:
    return [key for key in first | second if first.get(key) != second.get(key)]


@cache
def _load_shipped_models() -> dict[str, dict[KeyPath, Any]]:
    paths = {name: f"_base_/models/{name.replace('-', '_')}.py" for name in MODEL_BASES}
    models = {name: Config.fromfile(config_path(path)).model for name, path in paths.items()}
    return {name: _get_network_values(model) for name, model in models.items()}


@cache
def _load_shipped_variants(name: str) -> list[dict[KeyPath, Any]]:
    """Return the flattened model of ``name``, and those of its configs for the benchmarks."""
    paths = Path(config_path(name.replace("-", "_"))).glob("*.py")
    models = [Config.fromfile(path).model for path in paths]
    variants = [_get_network_values(model) for model in models if identify_model(model) == name]
    return [_load_shipped_models()[name], *variants]


def identify_model(config: Mapping[str, Any]) -> str:
    """Return the name of the shipped model from which ``config`` differs in the fewest values."""
    values, models = _get_network_values(config), _load_shipped_models()
    # A narrowed default model would otherwise be nearest to the small one.
    key = ("backbone", "half_size")
    names = [name for name in models if bool(models[name].get(key)) == bool(values.get(key))]
    return min(names, key=lambda name: len(_list_changed_keys(values, models[name])))


def is_same_family(config: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
    """Whether two model configs have the same types of backbone, head and denoiser."""
    type_paths = [
        ("backbone", "type"),
        ("decode_head", "type"),
        ("decode_head", "denoiser", "type"),
    ]
    return not set(type_paths) & set(list_differences(config, stored))


def check_bands(bands: Bands | None, stored: Mapping[str, Any], path: str | Path) -> None:
    """Raise if ``bands`` scales the input differently from the stored model's."""
    if bands and stored.get("bands") and not bands.is_interchangeable(Bands(**stored["bands"])):
        raise FileError(
            path,
            f"was trained with bands={stored['bands']}, unlike the config. "
            "Use the config that it was trained with.",
        )
