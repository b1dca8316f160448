"""Importing this module registers every component. Configs name it in ``custom_imports``."""

import contextlib
import io
import warnings

from mmseg_diff import installation

installation.check_installation()

# On import, mmseg reports missing optional dependencies, none of which this package uses.
with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
    warnings.simplefilter("ignore")
    installation.install_placeholder_ops()
    import mmseg.datasets
    import mmseg.models  # noqa: F401

from mmseg_diff import datasets, engine, evaluation, models  # noqa: E402

__all__ = ["datasets", "engine", "evaluation", "models"]
