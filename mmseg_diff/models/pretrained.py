"""Selecting and loading the pretrained weights of any backbone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
from mmengine.runner import checkpoint as mmengine_checkpoint
from torch import nn

from mmseg_diff.errors import ConfigError, FileError, InputError
from mmseg_diff.models.stems import adapt_stem_weights
from mmseg_diff.zoo import walk_dicts

_PRETRAINED_BY_DEFAULT = ("TimmEncoder", "TIMMBackbone", "mmseg.TIMMBackbone")
_URL_TABLES = {
    "open-mmlab": mmengine_checkpoint.get_external_models,
    "openmmlab": mmengine_checkpoint.get_external_models,
    "mmcls": mmengine_checkpoint.get_mmcls_models,
    "torchvision": mmengine_checkpoint.get_torchvision_models,
}


def select_weights(config: dict[str, Any], pretrained: str | None) -> dict[str, Any]:
    """Return a copy of a backbone's config with the source of its weights set.

    Args:
        pretrained: The segmentor's argument. A path in ``config["pretrained"]`` overrides it, as
            does False, which trains any backbone from scratch.
    """
    config = deepcopy(config)
    if config.get("pretrained") is False:
        for part in filter(None, (config, config.get("backbone_cfg"))):
            part.pop("init_cfg", None)
            part.pop("pretrained", None)
            if part["type"] in _PRETRAINED_BY_DEFAULT:
                part["pretrained"] = False
    elif pretrained and not isinstance(config.get("pretrained"), str):
        config["pretrained"] = pretrained
    if str(config["type"]).endswith("TIMMBackbone"):
        _defer_timm_weights(config)
    return config


def _defer_timm_weights(config: dict[str, Any]) -> None:
    """Move ``TIMMBackbone``'s loading from its constructor, where no hook can adapt the stem."""
    is_mmseg = config["type"] in _PRETRAINED_BY_DEFAULT
    if config.get("pretrained", is_mmseg) or config.get("checkpoint_path"):
        wrapper_keys = ("type", "_scope_", "pretrained", "in_channels", "init_cfg", "norm_layer")
        options = {key: value for key, value in config.items() if key not in wrapper_keys}
        init_cfg = {"type": "TimmWeights", "features_only": is_mmseg, **options}
        config.update(pretrained=False, checkpoint_path="", init_cfg=init_cfg)


def list_weight_sources(model: dict[str, Any]) -> list[str]:
    """List the paths, URLs and timm names that a segmentor's config initialises weights from."""
    backbone = select_weights(model["backbone"], model.get("pretrained"))
    sources = []
    for part in walk_dicts({**model, "pretrained": None, "backbone": backbone}):
        pretrained = part.get("pretrained", part.get("type") in _PRETRAINED_BY_DEFAULT)
        if part.get("type") == "Pretrained":
            sources.append(part.get("checkpoint"))
        elif part.get("type") == "TimmWeights" or pretrained is True:
            sources.append(part.get("checkpoint_path") or part.get("model_name"))
        else:
            sources.append(pretrained or (part.get("ddpm") and part.get("ddpm_weights")))
    return [str(source) for source in sources if source]


@contextmanager
def guard_weight_loading(
    backbone: nn.Module, channel_count: int, optical_count: int
) -> Iterator[None]:
    """Wrap ``init_weights``: adapt the stem, and raise if weights are unavailable or do not fit."""
    if getattr(backbone, "is_init", False):
        yield
        return
    init_cfgs = [getattr(module, "init_cfg", None) for module in backbone.modules()]
    sources = {p["checkpoint"]: p for p in walk_dicts(init_cfgs) if p.get("type") == "Pretrained"}
    for source, init_cfg in sources.items():
        checkpoint, prefix = _fetch_checkpoint(source), init_cfg.get("prefix")
        # mmengine reports this with a bare assert.
        if prefix and not any(
            k.startswith(prefix) for k in checkpoint.get("state_dict", checkpoint)
        ):
            raise ConfigError(
                "init_cfg.prefix", f"is {prefix!r}. No key in {source} starts with it. Correct it."
            )
    loaded_names: list[str] = []

    def record_matches(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            if getattr(state_dict.get(prefix + name), "shape", None) == parameter.shape:
                loaded_names.append(prefix + name)

    with adapt_stem_weights(backbone, channel_count, optical_count), ExitStack() as hooks:
        for module in backbone.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(record_matches))
        yield
    if sources and not loaded_names:
        raise InputError(
            f"No tensor in {', '.join(sources)} fits {type(backbone).__name__}. Check the file and "
            "init_cfg.prefix. Weights from another library need one of mmseg's "
            "tools/model_converters."
        )


def _fetch_checkpoint(source: str) -> dict[str, Any]:
    """Read ``source``, after downloading it into torch's cache if necessary."""
    try:
        return mmengine_checkpoint.CheckpointLoader.load_checkpoint(source, map_location="cpu")
    except (OSError, HTTPException, RuntimeError, EOFError, KeyError) as error:
        scheme, _, name = source.partition("://")
        url = _URL_TABLES[scheme]().get(name, "") if scheme in _URL_TABLES else source
        if url.startswith(("http://", "https://")):
            cache_path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
            remedy = f"Download {url} on another machine and copy it to {cache_path}"
        elif name:
            remedy = "Correct the name in the config"
        else:
            remedy = f"Put the checkpoint at {Path(source).expanduser().absolute()}"
        raise FileError(
            source,
            f"could not be loaded as pretrained weights ({error!r}). {remedy}, or "
            "train from scratch with --cfg-options model.backbone.pretrained=False.",
        ) from error
