"""The runner, hooks, optimisers and schedulers, registered in mmengine's registries."""

import mmseg  # noqa: F401  (first, since it loads the rest of the plugin)

from mmseg_diff.engine.distributed import SceneDataParallel
from mmseg_diff.engine.fine_tuning import FineTuneHook
from mmseg_diff.engine.hooks import SceneHook
from mmseg_diff.engine.logger_hook import SceneLoggerHook
from mmseg_diff.engine.muon import MuonAdamW
from mmseg_diff.engine.optimisation import GroupedConstructor, StretchedLR, WarmupCosineLR
from mmseg_diff.engine.runner import SceneRunner
from mmseg_diff.engine.visualisation import SampleGridHook, SceneVisualizationHook

__all__ = [
    "FineTuneHook",
    "GroupedConstructor",
    "MuonAdamW",
    "SampleGridHook",
    "SceneDataParallel",
    "SceneHook",
    "SceneLoggerHook",
    "SceneRunner",
    "SceneVisualizationHook",
    "StretchedLR",
    "WarmupCosineLR",
]
