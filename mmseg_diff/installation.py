"""Checks and repairs of the installed stack: upstream OpenMMLab, or its maintained onedl fork."""

import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any

from mmseg_diff.errors import InstallationError

_CONFLICTING_PACKAGES = {
    "onedl-mmsegmentation": ("mmsegmentation",),
    "onedl-mmengine": ("mmengine", "mmengine-lite"),
    "onedl-mmcv": ("mmcv", "mmcv-lite", "mmcv-full"),
}


@cache
def check_installation() -> None:
    """Raise for a broken installation that ``pip check`` does not report."""
    for fork, upstream in _CONFLICTING_PACKAGES.items():
        conflicts = [name for name in upstream if _is_installed(name)]
        if conflicts and _is_installed(fork):
            raise InstallationError(
                f"{fork} and {conflicts[0]} are both installed, and overwrite each other's files. "
                f"Run: pip uninstall -y {fork} {conflicts[0]} && pip install {fork}"
            )
    try:
        import_module("cv2")
    except ImportError as error:
        raise InstallationError(
            f"OpenCV does not load ({error}). On a server without libGL, run: pip uninstall -y "
            "opencv-python && pip install --force-reinstall --no-deps opencv-python-headless"
        ) from error


def restore_find_loader() -> None:
    """Define ``pkgutil.find_loader``: Python 3.14 removed it, and upstream mmengine calls it."""

    def find_loader(module_name: str) -> object:
        spec = find_spec(module_name)
        return spec.loader if spec else None

    vars(pkgutil).setdefault("find_loader", find_loader)


def install_placeholder_ops() -> None:
    """Let upstream mmseg load on mmcv-lite. It imports compiled ops that our models never call."""
    if not _is_installed("mmsegmentation") or find_spec("mmcv._ext"):
        return

    def get_placeholder(name: str) -> Callable:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_missing_op(*_args: Any, **_kwargs: Any) -> None:
            raise InstallationError(
                f"This model needs mmcv's compiled {name}. Install the full mmcv."
            )

        return raise_missing_op

    sys.modules["mmcv._ext"] = module = module_from_spec(ModuleSpec("mmcv._ext", None))
    module.__dict__["__getattr__"] = get_placeholder


def _is_installed(name: str) -> bool:
    return any(metadata.distributions(name=name))
