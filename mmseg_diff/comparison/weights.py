"""Checking every config's pretrained weights before any config trains."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from mmengine.config import Config
from mmseg.registry import MODELS

from mmseg_diff.checkpoints import read_checkpoint, restrict_to_plain_data
from mmseg_diff.comparison.configs import ComparedConfig
from mmseg_diff.errors import AggregateError, InputError


def require_pretrained_weights(compared_configs: Sequence[ComparedConfig]) -> None:
    """Raise one error that names every config whose initial weights cannot be loaded."""
    errors = []
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # mmengine logs a line for each tensor that it initialises.
    try:
        for compared_config in compared_configs:
            try:
                _load_initial_weights(compared_config)
            except InputError as error:
                errors.append(f"{compared_config.name}: {error}")
    finally:
        logging.disable(disabled_level)
    if errors:
        raise AggregateError("Nothing was trained, because of these weights:", errors)


def _load_initial_weights(compared_config: ComparedConfig) -> None:
    if path := compared_config.cfg.get("load_from"):
        read_checkpoint(path)
    elif compared_config.pretrained:
        model = None
        with suppress(Exception):  # Its own run reports a build error, and the other runs continue.
            model = MODELS.build(Config(compared_config.cfg.to_dict()).model)
        if model is not None:
            with restrict_to_plain_data("Its pretrained checkpoint"):
                model.init_weights()
