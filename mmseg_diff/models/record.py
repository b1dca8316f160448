"""A model config as the plain data that a checkpoint stores, and the types that it may name."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine.registry import MODELS as ROOT_MODELS

from mmseg_diff.errors import FileError
from mmseg_diff.zoo import walk_dicts

#: The key of the record in a checkpoint.
RECORD_KEY = "mmseg_diff"

# Inference needs none of these, and through them a record could load further files.
_TRAINING_KEYS = (
    *("init_cfg", "loss_decode", "sampler", "train_cfg"),
    *("checkpoint_path", "class_weight", "class_embed_path"),
    *("checkpoint", "ddpm_weights", "ddpm_config"),
)
_SCOPES = ("mmseg", "mmpretrain")
# mmpretrain's other models, such as HuggingFaceClassifier, load files and code when they are built.
_MMPRETRAIN_PACKAGES = ("backbones", "necks", "utils")


def is_training_key(key: Any) -> bool:
    return key in _TRAINING_KEYS or str(key).startswith("pretrained_")


def serialise_config(config: Any) -> Any:
    """Return a model config as plain data, without its losses and weight initialisers."""
    if isinstance(config, dict):
        if str(config.get("type")).endswith("TIMMBackbone"):
            config = {**config, "pretrained": True}  # Its default, which downloads, becomes False.
        return {
            key: (False if value is True else None)
            if key == "pretrained"
            else serialise_config(value)
            for key, value in config.items()
            if not is_training_key(key)
        }
    if isinstance(config, list | tuple | range):
        items = [serialise_config(item) for item in config]
        return items if isinstance(config, list) else tuple(items)
    if isinstance(config, type):
        return config.__name__
    return config if isinstance(config, str | int | float | None) else repr(config)


def _list_type_names(config: Any, scope: str = "mmseg") -> Iterator[tuple[str, str]]:
    """Yield the scope and the name of everything that mmengine would look up to build it."""
    if isinstance(config, dict):
        scope = str(config.get("_scope_", scope))
        # mmseg's TIMMBackbone looks up its norm_layer as a type. Ours leaves that to timm's table.
        keys = ["type"] if config.get("type") == "TimmEncoder" else ["type", "norm_layer"]
        yield from ((scope, str(config[key])) for key in keys if config.get(key) is not None)
        config = list(config.values())
    if isinstance(config, list | tuple):
        for item in config:
            yield from _list_type_names(item, scope)


def check_types(config: Any, path: str | Path, trusted_config: Any = None) -> None:
    """Allow only registered modules. mmengine would import and call any dotted name.

    Args:
        trusted_config: The user's own config. Whatever it names is allowed too.
    """
    # timm resolves a name such as "hf-hub:owner/repository" by a download.
    for name in _list_model_names(config) - _list_model_names(trusted_config):
        if ":" in name:
            raise FileError(
                path,
                f"has model_name={name!r}, which would be fetched. If you trust it, use a "
                "config that names it too.",
            )
    trusted_names = set(_list_type_names(trusted_config))
    for scope, name in _list_type_names(config):
        if (scope, name) not in trusted_names and not _is_registered(name, scope):
            raise FileError(
                path,
                f"names {name if scope in _SCOPES else scope!r}, which is not a registered "
                "model part. If it is your own, import its module: with --import MODULE in "
                "predict and export, or with custom_imports in a config.",
            )


def _list_model_names(config: Any) -> set[str]:
    return {str(part["model_name"]) for part in walk_dicts(config) if "model_name" in part}


def _is_registered(name: str, scope: str) -> bool:
    prefix, _, name = name.rpartition(".")
    if not {scope, prefix or scope} <= set(_SCOPES):
        return False
    import_module(f"{prefix or scope}.models")
    part = ROOT_MODELS.children[prefix or scope].module_dict.get(name)
    if part is None:
        return name in ROOT_MODELS.module_dict
    package = part.__module__.split(".")
    return package[0] != "mmpretrain" or package[2] in _MMPRETRAIN_PACKAGES
