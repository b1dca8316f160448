"""Scores. Only ``metric`` needs mmseg, so ``score`` can use the formulas without importing it."""

from importlib import import_module
from typing import Any

from wrapt import register_post_import_hook

__all__ = ["SceneMetric"]

register_post_import_hook(lambda _: import_module(f"{__name__}.metric"), "mmseg")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.metric"), name)
