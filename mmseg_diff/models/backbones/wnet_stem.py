"""WNetFormer's image stem."""

from collections.abc import Sequence

from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor, nn

from mmseg_diff.models.layers.residual import ResidualChain


@MODELS.register_module()
class WNetStem(BaseModule):
    """Three residual blocks at full size, then patch embeddings for CADEF (PKDiff, eq. 11).

    The released RNDiff feeds the time to this stem. Without it, the stem runs once a scale.

    Args:
        optical_bands: How many of the bands are not height. The segmentor sets it.
        sees_height: Give the residual blocks the height as a band even where CADEF fuses it too.
            The patch embeddings, which are CADEF's queries, still take only the optical bands.
    """

    def __init__(
        self,
        in_channels: int,
        channels: int = 32,
        patches: Sequence[int] = (),
        optical_bands: int | None = None,
        sees_height: bool = False,
    ) -> None:
        super().__init__()
        self.embedded_bands = optical_bands if sees_height and optical_bands else in_channels
        self.stem = ResidualChain(in_channels, channels, 3)
        self.embeddings = nn.ModuleList(
            nn.Conv2d(self.embedded_bands, channels, size, size) for size in patches
        )
        self.feature_channels = [channels] * (1 + len(patches))

    def forward(self, image: Tensor) -> list[Tensor]:
        optical = image[:, : self.embedded_bands]
        return [self.stem(image), *(embed(optical) for embed in self.embeddings)]
