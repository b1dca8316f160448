"""Diffusion segmentation of aerial and satellite imagery, as an MMSegmentation plugin."""

import sys
from importlib import import_module
from pathlib import Path

from wrapt import register_post_import_hook

# An editable install or PYTHONPATH bypasses requires-python, and the modules need 3.12's syntax.
if sys.version_info < (3, 12):  # noqa: UP036
    raise ImportError(
        f"mmseg_diff does not run on Python {sys.version.split()[0]} ({sys.executable}). "
        "Install it on Python 3.14 or later: in the checkout, run make install."
    )

from mmseg_diff.installation import restore_find_loader
from mmseg_diff.zoo import stock_model

__all__ = ["config_path", "stock_model"]
__version__ = "0.3.0"


def config_path(name: str) -> str:
    """Where a shipped config, such as ``pkdiff/folder.py``, lies in a wheel or a checkout."""
    package = Path(__file__).parent
    root = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return str(root / name)


# mmengine calls it only when it builds a model or an optimiser, so any import order works.
restore_find_loader()
# Importing mmseg takes seconds that `--help` and `mmseg_diff.geo` should not pay, so the
# components are registered at the moment when something else imports it.
register_post_import_hook(lambda _: import_module("mmseg_diff.plugin"), "mmseg")
