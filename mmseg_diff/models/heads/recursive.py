"""The head that denoises a class map over timesteps and scales."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from mmengine.model import BaseModule
from mmseg.models.losses import CrossEntropyLoss
from mmseg.registry import MODELS
from torch import Tensor, nn

from mmseg_diff.diffusion.herd import HERD
from mmseg_diff.diffusion.noise import draw_training_noise, repeat_pattern
from mmseg_diff.diffusion.recursion import State, run_recursion
from mmseg_diff.diffusion.schedule import Stage, build_schedule
from mmseg_diff.errors import ConfigError
from mmseg_diff.limits import MAX_STEPS
from mmseg_diff.models.denoisers.base import ConditionedDenoiser
from mmseg_diff.models.layers.refiner import Refiner
from mmseg_diff.resampling import resize


@MODELS.register_module()
class RecursiveDenoisingHead(BaseModule):
    """RNDiff's recursion around a denoiser.

    Args:
        denoiser: The config of a :class:`Denoiser`.
        num_steps: The timesteps T.
        train_steps: T in training, if it differs.
        strides: The stride of the state at each scale, coarsest first.
        order: ``loop`` or ``linear``.
        herd: The arguments of :class:`HERD`, or None for no gate.
        refiner: The arguments of a :class:`Refiner` that sharpens the last state, or None.
        update_each_stage: Update the weights after each (step, scale), as the papers do.
        mse_weight: The weight of the squared error of the predicted noise.
        loss_decode: Further losses. They get the logarithm of each stage's prediction.
        recursive: False is the control. Each stage starts from noise, so that all still train
            the features, and only the last runs at inference.
    """

    align_corners = False

    def __init__(
        self,
        num_classes: int,
        denoiser: dict[str, Any] | None = None,
        in_channels: Sequence[int] | None = None,
        image_channels: int | None = None,
        num_steps: int | None = None,
        train_steps: int | None = None,
        strides: Sequence[int] = (4, 2, 1),
        order: str = "loop",
        herd: dict[str, Any] | None = None,
        refiner: dict[str, Any] | None = None,
        update_each_stage: bool = True,
        mse_weight: float = 1.0,
        loss_decode: dict[str, Any] | Sequence[dict[str, Any]] = (),
        ignore_index: int = 255,
        recursive: bool = True,
        **unknown_options: Any,
    ) -> None:
        super().__init__()
        if image_channels is None:  # DiffusionSegmentor supplies it.
            raise ConfigError(
                "decode_head",
                "is a RecursiveDenoisingHead, which runs the encoder itself and so requires "
                'model.type="DiffusionSegmentor".',
            )
        if unknown_options:
            raise ConfigError(
                "decode_head",
                f"has {sorted(unknown_options)}, which RecursiveDenoisingHead does not take. "
                "Remove them, or set _delete_=True if they are inherited from another head.",
            )
        if denoiser is None or in_channels is None or num_steps is None:
            raise ConfigError(
                "decode_head",
                f"has denoiser={denoiser}, in_channels={in_channels} and "
                f"num_steps={num_steps}. RecursiveDenoisingHead requires all three.",
            )
        if not 1 <= num_steps <= MAX_STEPS:
            raise ConfigError("num_steps", f"is {num_steps}. Use 1 to {MAX_STEPS}.")
        self.num_classes = self.out_channels = num_classes
        self.num_steps, self.train_steps = num_steps, train_steps
        self.strides, self.order = tuple(strides), order
        self.update_each_stage, self.mse_weight = update_each_stage, mse_weight
        self.ignore_index, self.recursive = ignore_index, recursive
        self.denoiser = MODELS.build(
            {"num_classes": num_classes, "in_channels": in_channels, **denoiser}
        )
        if not hasattr(self.denoiser, "size_divisor"):
            raise ConfigError(
                "decode_head.denoiser",
                f"is a {denoiser['type']}, which must subclass mmseg_diff.models.Denoiser.",
            )
        self.size_divisor = self.denoiser.size_divisor(self.strides[0])
        self.herd = None if herd is None else HERD(num_classes, **herd)
        self.refiner = None
        if refiner is not None:
            self.refiner = Refiner(image_channels, in_channels[0], num_classes, **refiner)
        losses = [loss_decode] if isinstance(loss_decode, dict) else loss_decode
        self.loss_decode = nn.ModuleList(MODELS.build(loss) for loss in losses)

    def list_stages(self) -> list[Stage]:
        if not self.recursive:
            return [self.list_updates()[-1][-1]._replace(position=0)]
        return build_schedule(self.num_steps, len(self.strides), self.order)

    def list_updates(self) -> list[list[Stage]]:
        """The training stages, grouped by the optimiser update that they share."""
        stages = build_schedule(self.train_steps or self.num_steps, len(self.strides), self.order)
        return [[stage] for stage in stages] if self.update_each_stage else [stages]

    def sample(
        self, denoise: ConditionedDenoiser, patterns: Tensor, state: State | None = None
    ) -> Iterator[tuple[Tensor, State]]:
        """Run every stage of inference, with the same noise patterns for every window."""

        def draw_noise(index: int, scale: int) -> Tensor:
            return repeat_pattern(patterns[index], denoise.inputs.shape[0], denoise.sizes[scale])

        stages = self.list_stages()
        return run_recursion(denoise, stages, draw_noise, state, self.herd, self.recursive)

    def forward(self, denoise: ConditionedDenoiser, patterns: Tensor) -> Tensor:
        """Return the logits after the last stage, at the size of the inputs."""
        for _, state in self.sample(denoise, patterns):  # noqa: B007
            pass
        return self._compute_logits(denoise, state)

    def _compute_logits(self, denoise: ConditionedDenoiser, state: State) -> Tensor:
        logits = state.prediction.log()
        if self.refiner is not None:
            logits = self.refiner(denoise.inputs, denoise.features[0], logits)
        return resize(logits.contiguous(), denoise.inputs.shape[2:])

    def loss(
        self,
        denoise: ConditionedDenoiser,
        labels: Tensor,
        seeds: Sequence[int],
        stages: Sequence[Stage],
        state: State | None,
    ) -> tuple[dict[str, Tensor], State]:
        """The mean losses of ``stages``, each at its own scale, plus the refined output's."""

        def draw_noise(index: int, scale: int) -> Tensor:
            shape = (self.num_classes, *denoise.sizes[scale])
            return draw_training_noise(seeds, index, shape, labels.device)

        @cache
        def subsample_labels(height: int) -> Tensor:
            stride = labels.shape[1] // height
            return labels[:, stride // 2 :: stride, stride // 2 :: stride].contiguous()

        losses: dict[str, Any] = defaultdict(int)

        def add_losses(logits: Tensor, weight: float) -> None:
            for loss in self.loss_decode:
                value = self._compute_loss(loss, logits, subsample_labels(logits.shape[2]))
                losses[f"decode.{loss.loss_name}"] += value * weight

        steps = run_recursion(denoise, stages, draw_noise, state, self.herd, self.recursive)
        for estimate, next_state in steps:
            if self.mse_weight:
                error = self._compute_squared_error(estimate, subsample_labels(estimate.shape[2]))
                losses["decode.loss_mse"] += error * (self.mse_weight / len(stages))
            add_losses(next_state.prediction.log().contiguous(), 1 / len(stages))
        if self.refiner is not None:
            add_losses(self._compute_logits(denoise, next_state), 1)
        return dict(losses), next_state.detach()

    def _compute_loss(self, loss: nn.Module, logits: Tensor, labels: Tensor) -> Tensor:
        options: dict[str, Any] = {"ignore_index": self.ignore_index}
        is_unweighted = type(loss) is CrossEntropyLoss and loss.class_weight is None
        if is_unweighted and loss.avg_non_ignore and not loss.use_sigmoid:
            # mmseg would count the pixels on the host, which synchronises with the GPU.
            options["avg_factor"] = (labels != self.ignore_index).sum()
        return loss(logits, labels, **options)

    def _compute_squared_error(self, estimate: Tensor, labels: Tensor) -> Tensor:
        """The error of the predicted noise, which equals the one-hot label minus the estimate.

        Ignored pixels add zero but still count, so that the mean over ranks is the batch's.
        """
        classes = torch.arange(self.num_classes, device=labels.device).view(-1, 1, 1)
        error = estimate - (labels[:, None] == classes).to(estimate.dtype)
        return (error.square() * (labels[:, None] != self.ignore_index)).mean()
