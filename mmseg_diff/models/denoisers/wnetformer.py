"""The denoiser of RNDiff and PKDiff, with P-MSDiff's parallel branches."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor, nn

from mmseg_diff.diffusion.schedule import Stage
from mmseg_diff.models.denoisers.base import Denoiser
from mmseg_diff.models.layers.linear_attention import AttentionBlock
from mmseg_diff.models.layers.residual import ResidualChain
from mmseg_diff.models.layers.time import TimeEmbedding, TimeModulation
from mmseg_diff.resampling import resize

_DEPTH = 3


class _Level(nn.Module):
    """Two residual blocks, attention, and a resampling by two."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        time_channels: int,
        attention: dict,
        upsample: bool,
    ):
        super().__init__()
        self.blocks = ResidualChain(in_channels, out_channels, 2, time_channels)
        self.attention = AttentionBlock(out_channels, **attention)
        self.resample = (nn.ConvTranspose2d if upsample else nn.Conv2d)(
            out_channels, out_channels, 4, 2, 1
        )

    def forward(self, maps: Tensor, time: Tensor) -> Tensor:
        return self.resample(self.attention(self.blocks(maps, time)))


class _UNet(nn.Module):
    """A stem for the state, three levels down and three up. Level 0 is at half size.

    Args:
        side_channels: By level, the width of branch features that join the up path.
    """

    def __init__(
        self,
        num_classes: int,
        channels: int,
        time_channels: int,
        attention: dict,
        side_channels: Mapping[int, int],
    ) -> None:
        super().__init__()
        self.widths = [channels << level for level in range(_DEPTH + 1)]
        self.stem = ResidualChain(num_classes, channels, 3, time_channels)
        pairs = list(pairwise(self.widths))
        self.down = nn.ModuleList(
            _Level(fine, coarse, time_channels, attention, False) for fine, coarse in pairs
        )
        self.up = nn.ModuleList(
            _Level(2 * coarse, fine, time_channels, attention, True) for fine, coarse in pairs
        )
        self.joins = nn.ModuleDict(
            {
                str(level): nn.Conv2d(pairs[level][1] + side_width, pairs[level][1], 1)
                for level, side_width in side_channels.items()
            }
        )

    def run_down_path(
        self, maps: Tensor, time: Tensor, addends: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """The output of each level down, finest first, with each of ``addends`` added to one."""
        skips = []
        for index, level in enumerate(self.down):
            maps = level(maps, time) + addends[index] if addends else level(maps, time)
            skips.append(maps)
        return skips

    def run_up_path(
        self, skips: Sequence[Tensor], time: Tensor, side_features: Mapping[int, list[Tensor]]
    ) -> list[Tensor]:
        """The output of each level up, finest first."""
        outputs = [skips[-1]]
        for level in reversed(range(_DEPTH)):
            maps = outputs[0]
            if level in side_features:  # P-MSDiff, eq. 11
                maps = self.joins[str(level)](torch.cat([maps, *side_features[level]], 1))
            outputs.insert(0, self.up[level](torch.cat([maps, skips[level]], 1), time))
        return outputs[:-1]


@MODELS.register_module()
class WNetFormer(Denoiser):
    """Predicts the noise in the state, and returns the state minus that noise.

    Args:
        in_channels: The width of the image stem, which is also the first of the four doubling
            widths here. CADEF's features at 1/2, 1/4 and 1/8 may follow, and join the skips.
        attention: ``linear`` or ``cbla``.
        branches: How many of P-MSDiff's half-width branches run, at 1/2 and then 1/4 size.
        deep_fusion: CADEF's features also go down to the next level, and the finest of them
            reaches the output without passing a GroupNorm. Their projections start at zero.
    """

    encodes_each_scale = True

    def __init__(
        self,
        num_classes: int,
        in_channels: Sequence[int],
        attention: str = "linear",
        branches: int = 0,
        heads: int = 4,
        head_channels: int = 32,
        deep_fusion: bool = False,
    ) -> None:
        super().__init__()
        channels, *fused = in_channels
        time_channels, branch_channels = 2 * channels, max(channels // 2, 8)
        options = {"kind": attention, "heads": heads, "depth": head_channels}
        self.time = TimeEmbedding(time_channels, max_frequency=100)
        self.branches = nn.ModuleList(
            _UNet(num_classes, branch_channels, time_channels, options, {}) for _ in range(branches)
        )
        side_channels = {
            level: sum(
                branch_channels << (level - branch) for branch in range(min(level + 1, branches))
            )
            for level in range(_DEPTH if branches else 0)
        }
        self.main = _UNet(num_classes, channels, time_channels, options, side_channels)
        skips = list(zip(fused, self.main.widths[1:], strict=False))
        self.projections = nn.ModuleList(
            nn.Conv2d(in_width, out_width, 1) for in_width, out_width in skips
        )
        self.modulations = nn.ModuleList(
            TimeModulation(time_channels, out_width) for _, out_width in skips
        )
        self.last = ResidualChain(2 * channels, channels, 2)
        self.to_noise = nn.Conv2d(channels, num_classes, 1)
        self.bypass = nn.Conv2d(fused[0], num_classes, 1) if deep_fusion and fused else None
        if self.bypass is not None:
            for parameter in (*self.projections.parameters(), *self.bypass.parameters()):
                nn.init.zeros_(parameter)

    def size_divisor(self, coarsest_stride: int) -> int:
        return coarsest_stride << (_DEPTH + len(self.branches))

    def condition(
        self, features: Sequence[Tensor], stage: Stage, size: Sequence[int]
    ) -> list[Tensor]:
        fused = zip(self.projections, features[1:], strict=False)
        condition = [features[0], *(project(level) for project, level in fused)]
        if self.bypass is not None:
            condition.append(resize(self.bypass(features[1]), size))
        return condition

    def forward(self, noisy: Tensor, level: Tensor, condition: Sequence[Tensor]) -> Tensor:
        time = self.time(level)
        stem = self.main.stem(noisy, time) + condition[0]
        fused = [modulate(condition[i + 1], time) for i, modulate in enumerate(self.modulations)]
        if self.bypass is not None:
            skips = self.main.run_down_path(stem, time, fused)
        else:
            skips = self.main.run_down_path(stem, time)
            skips[: len(fused)] = map(torch.add, skips, fused)
        maps = self.main.run_up_path(skips, time, self._compute_branch_features(noisy, time))[0]
        estimate = noisy - self.to_noise(self.last(torch.cat([maps, stem], 1)))
        return estimate if self.bypass is None else estimate + condition[-1]

    def _compute_branch_features(self, noisy: Tensor, time: Tensor) -> dict[int, list[Tensor]]:
        """Each branch's outputs, by the main level of the same size."""
        side_features: dict[int, list[Tensor]] = {}
        branch: _UNet
        for index, branch in enumerate(self.branches):  # type: ignore[assignment]
            noisy = F.avg_pool2d(noisy, 2)
            outputs = branch.run_up_path(
                branch.run_down_path(branch.stem(noisy, time), time), time, {}
            )
            for level, output in zip(range(index, _DEPTH), outputs, strict=False):
                side_features.setdefault(level, []).append(output)
        return side_features
