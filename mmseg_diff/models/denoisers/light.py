"""PKDiff-Fast's denoiser."""

from collections.abc import Sequence

from mmseg.registry import MODELS
from torch import Tensor, nn

from mmseg_diff.diffusion.schedule import Stage
from mmseg_diff.models.denoisers.base import Denoiser
from mmseg_diff.models.layers.time import TimeEmbedding, TimeModulation
from mmseg_diff.resampling import resize


@MODELS.register_module()
class LightDenoiser(Denoiser):
    """Two convolutions correct the logits of the features, given the noisy state.

    It predicts classes and not noise, so it need not copy the noisy state to its output.

    Args:
        levels: The feature level that serves each scale, coarsest scale first.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int],
        channels: int = 32,
        levels: Sequence[int] = (2, 1, 0),
    ) -> None:
        super().__init__()
        self.levels = tuple(levels)
        self.guides = nn.ModuleList(nn.Conv2d(in_channels[i], channels, 1) for i in levels)
        self.priors = nn.ModuleList(nn.Conv2d(in_channels[i], num_classes, 1) for i in levels)
        self.time = TimeEmbedding(channels, max_frequency=3)
        self.embed = nn.Conv2d(num_classes, channels, 3, padding=1)
        self.modulate = TimeModulation(channels, channels)
        self.correction = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, num_classes, 1),
        )

    def size_divisor(self, coarsest_stride: int) -> int:
        return 2 * coarsest_stride

    def condition(
        self, features: Sequence[Tensor], stage: Stage, size: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        level = resize(features[self.levels[stage.scale]], size)
        return self.guides[stage.scale](level), self.priors[stage.scale](level).float()

    def forward(self, noisy: Tensor, level: Tensor, condition: tuple[Tensor, Tensor]) -> Tensor:
        guide, prior = condition
        hidden = guide + self.modulate(self.embed(noisy), self.time(level))
        return (prior + self.correction(hidden)).softmax(1)
