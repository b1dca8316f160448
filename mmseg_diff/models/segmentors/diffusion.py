"""The segmentor that encodes a window and then denoises its class map."""

from collections.abc import Iterator
from typing import Any, override

import torch
from mmengine.dist import is_distributed
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from mmseg_diff.diffusion.noise import draw_noise_patterns
from mmseg_diff.diffusion.recursion import State
from mmseg_diff.diffusion.schedule import Stage
from mmseg_diff.errors import ConfigError
from mmseg_diff.models.denoisers.base import ConditionedDenoiser
from mmseg_diff.models.segmentors.scene import SceneSegmentor

MAX_UNROLLED_STAGES = 16


@MODELS.register_module()
class DiffusionSegmentor(SceneSegmentor):
    """Any backbone and neck under a ``RecursiveDenoisingHead``."""

    def __init__(self, bands: dict[str, Any] | None = None, **options: Any) -> None:
        if options.get("auxiliary_head"):
            raise ConfigError(
                "auxiliary_head",
                "is set, but DiffusionSegmentor supervises every stage. Remove it.",
            )
        super().__init__(bands, **options)
        self.data_preprocessor.set_network_stride(self.decode_head.size_divisor)

    @override
    def _init_decode_head(self, decode_head: dict[str, Any]) -> None:
        super()._init_decode_head({**decode_head, "image_channels": self.bands.channels})

    def draw_noise(self, seed: int = 0) -> Tensor:
        draw_count = len(self.decode_head.list_stages()) + 1
        return draw_noise_patterns(draw_count, self.num_classes, seed).to(self.device)

    def bind_denoiser(self, inputs: Tensor) -> ConditionedDenoiser:
        """Return the denoiser for padded (B, channels, H, W) windows in their own units."""
        head = self.decode_head
        return ConditionedDenoiser(head.denoiser, self.encode, self.normalise(inputs), head.strides)

    def _compute_logits(self, inputs: Tensor, noise: Tensor | None) -> Tensor:
        return self.decode_head(self.bind_denoiser(inputs), noise)

    @torch.no_grad()
    def sample_trajectory(
        self, inputs: Tensor, state: State | None = None
    ) -> Iterator[tuple[Stage, Tensor]]:
        """Yield each stage, and the class probabilities (B, C, h, w) after it at its stride.

        Args:
            inputs: Windows (B, channels, H, W) in their own units.
            state: The state to start from. The default is noise.
        """
        denoise = self.bind_denoiser(self.data_preprocessor.pad(inputs.to(self.device)))
        steps = self.decode_head.sample(denoise, self.draw_noise(), state)
        for stage, (_, next_state) in zip(self.decode_head.list_stages(), steps, strict=True):
            yield stage, next_state.prediction

    def get_size_multiple(self) -> int | None:
        if self.decode_head.denoiser.encodes_each_scale:
            return None
        tile = getattr(getattr(self, "neck", None), "tile", 1)
        return max(self.decode_head.size_divisor, tile, 128)

    def list_repeated_parts(self) -> list[nn.Module]:
        head = self.decode_head
        is_too_large_to_unroll = (
            head.denoiser.encodes_each_scale or len(head.list_stages()) > MAX_UNROLLED_STAGES
        )
        return [head.denoiser] if is_too_large_to_unroll else []

    def forward(
        self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor", **options: Any
    ) -> Any:
        if mode != "denoise":
            return super().forward(inputs, data_samples, mode)
        labels = torch.cat([sample.gt_sem_seg.data for sample in data_samples])
        seeds = [sample.get("crop_id") for sample in data_samples]
        if None in seeds:  # A stock data set stores no crop_id.
            seeds = torch.randint(1 << 31, (len(seeds),)).tolist()
        return self.decode_head.loss(self.bind_denoiser(inputs), labels, seeds, **options)

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        """Return the losses of the first update. ``train_step`` makes all of them."""
        if self.count_updates() > 1 and is_distributed():
            raise ConfigError(
                "model_wrapper_cfg",
                "selects mmengine's DDP wrapper, which would make only the first of this model's "
                f"{self.count_updates()} updates per batch. "
                'Set model_wrapper_cfg=dict(type="SceneDataParallel").',
            )
        return next(self.iterate_losses(self, {"inputs": inputs, "data_samples": data_samples}))

    def count_updates(self) -> int:
        return len(self.decode_head.list_updates())

    def iterate_losses(
        self, module: nn.Module, data: dict[str, Any]
    ) -> Iterator[dict[str, Tensor]]:
        state = None
        for stages in self.decode_head.list_updates():
            losses, state = module(**data, mode="denoise", stages=stages, state=state)
            yield losses
