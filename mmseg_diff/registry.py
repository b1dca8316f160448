"""The ``mmseg_diff`` scope, for components whose names must equal those of mmseg's."""

from mmengine.registry import Registry
from mmseg.registry import TRANSFORMS as MMSEG_TRANSFORMS

TRANSFORMS = Registry("transform", parent=MMSEG_TRANSFORMS, scope="mmseg_diff")
