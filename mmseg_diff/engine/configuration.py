"""Loading a config, and keeping its copies of the input description equal.

mmseg's tools need ``bands``, ``legend`` and ``data_root`` copied into the model and the data sets.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import reduce
from operator import eq
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import init_default_scope

from mmseg_diff.config_values import build_from_config, escape_braces, translate_config_errors
from mmseg_diff.errors import ConfigError, FileError
from mmseg_diff.files import PathLike
from mmseg_diff.geo.bands import Bands
from mmseg_diff.imports import search_current_directory
from mmseg_diff.zoo import walk_dicts

_COPIED_KEYS = ("bands", "legend", "data_root")


class LiteralConfig(Config):
    """A config whose saved text loads to the same values: mmengine would expand ``{{ }}`` in it."""

    @property
    def pretty_text(self) -> str:
        return escape_braces(super().pretty_text)


def load_config(config: PathLike, options: dict[str, Any] | None = None) -> Config:
    """Read a config file, and apply overrides such as ``{"train_cfg.max_iters": 100}``."""
    path = Path(config)
    if not path.is_file() or path.suffix != ".py":
        raise FileError(path, "is not a config file. Write one with: mmseg-diff init DATA_DIR")
    with translate_config_errors(path), search_current_directory():
        cfg = Config.fromfile(path)
    apply_overrides(cfg, options or {})
    init_default_scope(cfg.get("default_scope", "mmseg"))
    return cfg


def apply_overrides(cfg: Config, options: Mapping[str, Any]) -> None:
    """Merge ``options`` into ``cfg``. One such as ``bands.height`` also changes every copy."""
    options, previous = deepcopy(dict(options)), cfg.to_dict()  # Merging removes _delete_ keys.
    names = [name for name in options if name.partition(".")[0] in _COPIED_KEYS]
    for name in names:
        if (key := name.partition(".")[0]) not in previous:
            reason = f"would have no effect, since the config has no top-level {key}."
            raise ConfigError(name, f"{reason} Set train_dataloader.dataset.{name} and its like.")
    cfg.merge_from_dict({name: options.pop(name) for name in names})
    for part in walk_dicts([cfg[key] for key in cfg]):
        for key in _COPIED_KEYS:
            if key in previous and part.get(key) == previous[key]:
                part[key] = deepcopy(cfg[key])
    if any(name.startswith("legend") for name in names) and "classes" in cfg.legend:
        cfg.merge_from_dict({"model.decode_head.num_classes": len(cfg.legend.classes)})
    cfg.merge_from_dict(options)
    # Options may also address the copies themselves, and the top-level values then follow them.
    for key, copy_key in (("bands", "model.bands"), ("legend", "train_dataloader.dataset.legend")):
        if key in cfg and any(name.startswith(copy_key) for name in options):
            cfg[key] = _get_nested_value(cfg, copy_key)
    check_input_copies(cfg)


def check_input_copies(cfg: Config) -> None:
    """Raise if the copies of ``bands`` or ``legend`` disagree.

    Validation and test scenes may be stored differently, such as with another kind of DSM.
    """
    comparisons: list[tuple[str, str, Callable[..., bool]]] = [
        ("bands", "model.bands", eq),
        ("train_dataloader.dataset.bands", "model.bands", eq),
        ("val_dataloader.dataset.bands", "model.bands", Bands.is_interchangeable),
        ("test_dataloader.dataset.bands", "model.bands", Bands.is_interchangeable),
        ("legend", "train_dataloader.dataset.legend", eq),
    ]
    for key, copy_key, agree in comparisons:
        value, copy = _get_nested_value(cfg, key), _get_nested_value(cfg, copy_key)
        if not (isinstance(value, dict) and isinstance(copy, dict)):
            continue
        if key != "legend":
            value, copy = (
                build_from_config(Bands, value, key),
                build_from_config(Bands, copy, copy_key),
            )
        if not agree(value, copy):
            name = copy_key.rpartition(".")[2]
            raise ConfigError(
                key,
                f"is {value}, but {copy_key} is {copy}. Give all copies the same value, or change "
                f"all at once with --cfg-options {name}.KEY=VALUE in a command of mmseg-diff.",
            )


def _get_nested_value(cfg: Config, key: str) -> Any:
    return reduce(lambda parent, name: (parent or {}).get(name), key.split("."), cfg)
