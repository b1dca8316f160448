"""Scene data sets and their transforms, registered in mmseg's registries."""

import mmseg  # noqa: F401  (first, since it loads the rest of the plugin)

from mmseg_diff.datasets.buildings import VaihingenBuildingsDataset
from mmseg_diff.datasets.folder import SceneFolderDataset, TarimDataset, UnlabelledDataset
from mmseg_diff.datasets.isprs import PotsdamSceneDataset, VaihingenSceneDataset
from mmseg_diff.datasets.loading import LoadScene, PackScene
from mmseg_diff.datasets.sampler import CropSampler
from mmseg_diff.datasets.survey_jitter import SurveyJitter
from mmseg_diff.datasets.transforms import OpticalJitter, RandomDihedral
from mmseg_diff.datasets.uavid import UAVidDataset

__all__ = [
    "CropSampler",
    "LoadScene",
    "OpticalJitter",
    "PackScene",
    "PotsdamSceneDataset",
    "RandomDihedral",
    "SceneFolderDataset",
    "SurveyJitter",
    "TarimDataset",
    "UAVidDataset",
    "UnlabelledDataset",
    "VaihingenBuildingsDataset",
    "VaihingenSceneDataset",
]
