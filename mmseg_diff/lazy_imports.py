"""Deferring the imports that mmseg's packages make at module level, and mapping seldom uses.

Python 3.15's ``sys.set_lazy_imports_filter`` selects imports in the same way, but 3.14 lacks it.
"""

import builtins
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import resolve_name
from typing import Any
from unittest.mock import patch

from wrapt import LazyObjectProxy, register_post_import_hook

#: By importing package, the packages whose import is deferred. The importer gets proxies, so it
#: must not use the names in an ``except`` clause during mapping, or depend on an ImportError.
DEFERRED_IMPORTS = {
    "mmseg_diff": ("matplotlib", "scipy", "torch.utils.flop_counter", "torchvision"),
    "mmseg": ("mmpretrain", "mmseg.utils.tokenizer", "scipy"),
    "mmengine": (  # These subclass torch's FSDP and ZeRO classes, which import sympy.
        "mmengine._strategy.fsdp",
        "mmengine.model.wrappers.fully_sharded_distributed",
        "mmengine.optim.optimizer.zero_optimizer",
    ),
    "timm": ("huggingface_hub", "timm.layers.attention_flex"),
    "torchvision": ("torch._dynamo",),
}


class _LazyNamespace:
    """The result of ``__import__`` for ``from module_name import ...``."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        def import_attribute() -> Any:
            return getattr(__import__(self._module_name, fromlist=[name]), name)

        return LazyObjectProxy(import_attribute, interface=Callable)


def defer_imports() -> AbstractContextManager:
    """Bind the names of ``from ... import`` statements in ``DEFERRED_IMPORTS`` to proxies.

    A proxy imports its module on first use. ``sys.modules`` holds only real modules, so every
    other importer gets the real objects.
    """
    register_post_import_hook(_defer_compiler_import, "timm.layers.typing")
    return patch.object(builtins, "__import__", partial(_import_or_defer, builtins.__import__))


def _defer_compiler_import(timm_typing: Any) -> None:
    """Replace timm's alias of ``torch.compiler.disable`` with torch's lazy equivalent."""
    from torch import _disable_dynamo

    timm_typing.disable_compiler = _disable_dynamo


def _import_or_defer(
    import_eagerly: Any,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    if fromlist and "*" not in fromlist and globals and locals is globals:
        package = globals.get("__package__") or ""
        module_name = resolve_name("." * level + name, package)
        prefixes = tuple(f"{each}." for each in DEFERRED_IMPORTS.get(package.split(".")[0], ()))
        if any(f"{module_name}.{item}.".startswith(prefixes) for item in fromlist):
            return _LazyNamespace(module_name)
    return import_eagerly(name, globals, locals, fromlist, level)
