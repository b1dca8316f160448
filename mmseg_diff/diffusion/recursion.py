"""The denoising step and the sampling loop that training, testing, mapping and export all run."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mmseg_diff.diffusion.herd import HERD
from mmseg_diff.diffusion.schedule import Stage
from mmseg_diff.resampling import resize


class State(NamedTuple):
    """Class probabilities (B, C, h, w), the scale that made them, and HERD's memory by scale."""

    prediction: Tensor
    scale: int
    memory: dict[int, Tensor]

    def detach(self) -> "State":
        memory = {scale: value.detach() for scale, value in self.memory.items()}
        return State(self.prediction.detach(), self.scale, memory)


def build_initial_state(gaussian: Tensor, first_stage: Stage) -> State:
    """Uniform noise, made from Gaussian noise so that the caller needs only one kind."""
    return State(0.5 + 0.5 * torch.erf(gaussian * 0.5**0.5), first_stage.scale, {})


def advance(
    state: State,
    stage: Stage,
    noise: Tensor,
    denoise: Callable[[Tensor, Tensor], Tensor],
    herd: HERD | None = None,
) -> tuple[Tensor, State]:
    """Noise the last prediction and denoise it. The label is never an input.

    Args:
        noise: Standard Gaussian noise, of the size of this stage's state.
        denoise: Maps the noisy state and its noise level to an estimate of the one-hot label.

    Returns:
        The raw estimate, on which the MSE is computed, and the next state.
    """
    previous = resize(state.prediction, noise.shape[-2:])
    noisy = previous.add(noise, alpha=stage.noise_level).clamp(0, 1)
    estimate = denoise(noisy, noisy.new_full((1,), stage.noise_level))
    gated, memory = estimate, state.memory
    if herd is not None:
        coarser = previous if state.scale < stage.scale else None
        gated, scale_memory = herd(estimate, memory.get(stage.scale), coarser)
        memory = {**memory, stage.scale: scale_memory}
        # DDP requires a gradient for the gate, also where the MSE is the only loss.
        estimate = gated if herd.gates_mse else estimate.add(gated, alpha=0)
    positive = gated.clamp(min=1e-6)
    return estimate, State(positive / positive.sum(1, keepdim=True), stage.scale, memory)


def run_recursion(
    denoise: Callable[[Stage, Tensor, Tensor], Tensor],
    stages: Iterable[Stage],
    draw_noise: Callable[[int, int], Tensor],
    state: State | None = None,
    herd: HERD | None = None,
    recursive: bool = True,
) -> Iterator[tuple[Tensor, State]]:
    """Yield the result of :func:`advance` for each stage. No gradient passes between stages.

    Args:
        denoise: Maps a stage, its noisy state and its noise level to an estimate of the label.
        draw_noise: Maps a draw's index and a scale to Gaussian noise of that scale's size.
        state: The state to start from, such as a prior map. The default is uniform noise.
        recursive: False starts every stage from noise.
    """
    for stage in stages:
        if state is None or not recursive:
            state = build_initial_state(draw_noise(0, stage.scale), stage)
        noise = draw_noise(stage.position + 1, stage.scale)
        estimate, state = advance(state.detach(), stage, noise, partial(denoise, stage), herd)
        yield estimate, state
