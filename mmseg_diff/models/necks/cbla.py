"""Cross-bridge linear attention as a plug-in for any backbone (P-MSDiff, section III-D)."""

from collections.abc import Sequence

from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn

from mmseg_diff.models.layers.linear_attention import AttentionBlock


@MODELS.register_module()
class CBLANeck(BaseModule):
    """One residual CBLA block on each level. Shapes do not change, so any head can follow."""

    def __init__(self, in_channels: Sequence[int], heads: int = 4, depth: int = 32) -> None:
        super().__init__()
        self.feature_channels = list(in_channels)
        self.blocks = nn.ModuleList(AttentionBlock(n, "cbla", heads, depth) for n in in_channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [block(level) for block, level in zip(self.blocks, features, strict=True)]
