"""Importing optional libraries and users' modules."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from mmseg_diff.errors import InputError, InstallationError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only one feature needs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InstallationError(
            f"This needs {module}, which did not load ({error}). "
            f'In the mmseg_diff checkout, run: pip install ".[{extra}]"'
        ) from error


def search_current_directory() -> AbstractContextManager:
    """Append the current directory to ``sys.path``, from which a console script omits it."""
    return patch.object(sys, "path", [*sys.path, str(Path.cwd())])


def import_user_modules(names: str | Iterable[str]) -> None:
    """Import modules by name or by the path of a ``.py`` file, so that they register parts."""
    for name in [names] if isinstance(names, str) else names:
        try:
            with search_current_directory():
                if name.endswith(".py"):
                    sys.path.insert(0, str(Path(name).absolute().parent))
                import_module(Path(name).stem if name.endswith(".py") else name)
        except (ImportError, SyntaxError) as error:
            raise InputError(
                f"--import {name} failed ({error}). Give a module that is installed or in the "
                "current directory, or the path of a .py file."
            ) from error
