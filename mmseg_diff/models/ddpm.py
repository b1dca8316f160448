"""LULC-SegNet's first stage: an unconditional DDPM, and the features that it yields."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from mmseg_diff.diffusion.noise import draw_noise_patterns, repeat_pattern
from mmseg_diff.geo.bands import Bands
from mmseg_diff.imports import import_extra
from mmseg_diff.models.preprocessor import ScenePreprocessor
from mmseg_diff.models.tuning.precision import autocast


class DDPM(nn.Module):
    """A U-Net that predicts noise. Its schedule and feature timesteps are stored with its weights.

    The paper gives no schedule. The default is that of the work which it cites for the timesteps.
    """

    betas: Tensor
    timesteps: Tensor
    pattern: Tensor

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int] = (64, 128, 256, 512),
        layers: int = 2,
        num_steps: int = 2000,
        beta_range: Sequence[float] = (1e-6, 1e-2),
        timesteps: Sequence[int] = (50, 100, 400),
    ) -> None:
        super().__init__()
        self.unet = import_extra("diffusers", "ddpm").UNet2DModel(
            in_channels=in_channels,
            out_channels=in_channels,
            block_out_channels=tuple(widths),
            layers_per_block=layers,
            down_block_types=("DownBlock2D",) * len(widths),
            up_block_types=("UpBlock2D",) * len(widths),
            norm_num_groups=min(32, widths[0] // 2),
            attention_head_dim=None,
        )
        self.size_divisor = 1 << (len(widths) - 1)
        self.feature_channels = [width * len(timesteps) for width in widths]
        self.register_buffer("betas", torch.linspace(beta_range[0], beta_range[1], num_steps))
        self.register_buffer("timesteps", torch.tensor(timesteps))
        self.register_buffer("pattern", draw_noise_patterns(1, in_channels)[0], persistent=False)

    def add_noise(self, images: Tensor, noise: Tensor, steps: Tensor) -> Tensor:
        """Standardised images at their timesteps (eq. 1-2)."""
        alpha_bar = (1 - self.betas).cumprod(0)[steps].view(-1, 1, 1, 1)
        # Halving a z-score gives about the range [-1, 1] that the schedule assumes.
        return alpha_bar.sqrt() * images / 2 + (1 - alpha_bar).sqrt() * noise

    def forward(self, images: Tensor, noise: Tensor, steps: Tensor) -> Tensor:
        """Noise the images, and predict that noise."""
        return self.unet(self.add_noise(images, noise, steps), steps).sample

    @torch.no_grad()
    def features(self, images: Tensor) -> list[Tensor]:
        """Eq. 7-8, finest first: each up block's last resnet, with the timesteps concatenated.

        The timesteps run as one batch. The noise is fixed, so they are repeatable. This follows
        ``UNet2DModel.forward``, since hooks on it would not survive ``torch.compile``.
        """
        unet, batch_size = self.unet, len(images)
        images = images.repeat(len(self.timesteps), 1, 1, 1)
        steps = self.timesteps[:, None].expand(-1, batch_size).flatten()
        noise = repeat_pattern(self.pattern, len(images), images.shape[2:])
        time = unet.time_embedding(unet.time_proj(steps))
        skips = [unet.conv_in(self.add_noise(images, noise, steps))]
        for block in unet.down_blocks:
            skips += block(skips[-1], time)[1]
        maps, levels = unet.mid_block(skips[-1], time), []
        for block in unet.up_blocks:
            for resnet in block.resnets:
                maps = resnet(torch.cat([maps, skips.pop()], 1), time)
            levels.append(torch.cat(maps.split(batch_size), 1))
            for upsample in block.upsamplers or ():
                maps = upsample(maps, skips[-1].shape[2:])
        return levels[::-1]

    @torch.no_grad()
    def sample(self, image_count: int, size: Sequence[int], num_steps: int = 25) -> Tensor:
        """Standardised images drawn by DDIM, always from the same noise."""
        scheduler = import_extra("diffusers", "ddpm").DDIMScheduler(
            len(self.betas), trained_betas=self.betas.tolist(), clip_sample_range=2.0
        )
        scheduler.set_timesteps(num_steps)
        shape = (
            image_count,
            self.unet.config.in_channels,
            *(n + -n % self.size_divisor for n in size),
        )
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.betas)
        for step in scheduler.timesteps:
            images = scheduler.step(
                self.unet(images, step).sample.float(), step, images
            ).prev_sample
        return images * 2


@MODELS.register_module()
class DDPMPretrainer(BaseModel):
    """Trains a :class:`DDPM` on the optical bands of unlabelled crops (eq. 6)."""

    def __init__(self, bands: dict[str, Any], ddpm: dict[str, Any], tuned: bool = True) -> None:
        self.bands, self.tuned = Bands(**bands), tuned
        super().__init__(ScenePreprocessor(self.bands))
        self.ddpm = DDPM(self.bands.optical, **ddpm)
        if tuned:
            self.to(memory_format=torch.channels_last)

    def forward(
        self, inputs: Tensor, data_samples: list[SegDataSample] | None = None, mode: str = "loss"
    ) -> dict[str, Tensor]:
        images = self.data_preprocessor.normalise(inputs)[:, : self.bands.optical]
        steps = torch.randint(len(self.ddpm.betas), (len(images),), device=images.device)
        noise = torch.randn_like(images)
        with autocast(images.device, self.tuned):
            error = self.ddpm(images, noise, steps) - noise
        return {"loss_noise": (error.square() * ~inputs[:, :1].isnan()).mean()}
