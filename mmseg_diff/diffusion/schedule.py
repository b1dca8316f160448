"""The order in which the recursion visits its timesteps and scales."""

from typing import NamedTuple

from mmseg_diff.errors import ConfigError


class Stage(NamedTuple):
    """One call of the denoiser: its index in the schedule, its scale (0 is coarsest) and noise."""

    position: int
    scale: int
    noise_level: float


def build_schedule(num_steps: int, num_scales: int, order: str = "loop") -> list[Stage]:
    """RNDiff's stages, with the noise level t = (T - step - scale / S) / T.

    ``loop`` visits every scale at every step. ``linear`` spends a block of steps on each scale.
    """
    steps = range(num_steps)
    if order == "loop":
        step_scale_pairs = [(step, scale) for step in steps for scale in range(num_scales)]
    elif order == "linear":
        step_scale_pairs = [(step, ((step + 1) * num_scales - 1) // num_steps) for step in steps]
    else:
        raise ConfigError("order", f"is {order!r}. Use 'loop' or 'linear'.")
    return [
        Stage(position, scale, (num_steps - step - scale / num_scales) / num_steps)
        for position, (step, scale) in enumerate(step_scale_pairs)
    ]
