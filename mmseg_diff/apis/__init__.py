"""The Python API, which the commands of ``mmseg-diff`` and the scripts in ``tools/`` call."""

from importlib import import_module
from typing import Any

from mmseg_diff.installation import check_installation

_MODULES = {
    "init": "configuring",
    "check": "checking",
    "train": "running",
    "test": "running",
    "predict": "mapping",
    "load_model": "mapping",
    "MapReport": "mapping",
    "MappingError": "mapping",
    "MapSession": "correcting",
    "score": "scoring",
    "compare": "comparing",
    "info": "inspecting",
    "ModelInfo": "inspecting",
    "export": "exporting",
    "choose_k": "clustering",
    "demo": "demonstration",
}
_NAMES_WITHOUT_MMSEG = ("init", "score", "info", "ModelInfo")
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """Import ``name`` on first access, so that the light functions do not import mmseg."""
    if name not in _MODULES:
        raise AttributeError(name)
    if name not in _NAMES_WITHOUT_MMSEG:
        check_installation()
        import_module("mmseg_diff.plugin")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
