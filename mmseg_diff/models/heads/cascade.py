"""The heads of mmseg's ``CascadeEncoderDecoder`` as one head."""

from collections.abc import Sequence
from typing import Any

from mmengine.model import BaseModule, ModuleList
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from mmseg.utils import add_prefix
from torch import Tensor


@MODELS.register_module()
class CascadeHead(BaseModule):
    """Heads in sequence, as in OCRNet. Each after the first also takes the previous logits."""

    def __init__(self, heads: Sequence[dict[str, Any]], num_classes: int) -> None:
        super().__init__()
        self.heads = ModuleList(MODELS.build({**h, "num_classes": num_classes}) for h in heads)
        self.num_classes = self.out_channels = num_classes
        self.align_corners = self.heads[-1].align_corners

    def _compute_stage_logits(self, features: Sequence[Tensor]) -> list[Tensor]:
        stage_logits: list[Tensor] = []
        for head in self.heads:
            stage_logits.append(head(features, *stage_logits[-1:]))
        return stage_logits

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self._compute_stage_logits(features)[-1]

    def loss(
        self, features: Sequence[Tensor], data_samples: list[SegDataSample], train_cfg: Any
    ) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for index, logits in enumerate(self._compute_stage_logits(features)):
            losses |= add_prefix(self.heads[index].loss_by_feat(logits, data_samples), str(index))
        return losses
