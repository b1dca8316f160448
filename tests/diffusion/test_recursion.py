import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmseg_diff.diffusion.herd import HERD
from mmseg_diff.diffusion.noise import draw_noise_patterns, draw_training_noise, repeat_pattern
from mmseg_diff.diffusion.recursion import State, advance, build_initial_state
from mmseg_diff.diffusion.schedule import Stage, build_schedule


def test_schedules_match_manual_calculation():
    loop = build_schedule(2, 3)
    assert [stage.scale for stage in loop] == [0, 1, 2, 0, 1, 2]
    assert [6 * stage.noise_level for stage in loop] == pytest.approx([6, 5, 4, 3, 2, 1])
    assert [stage.scale for stage in build_schedule(6, 3, "linear")] == [0, 0, 1, 1, 2, 2]


@given(st.integers(1, 200), st.integers(1, 4), st.sampled_from(["loop", "linear"]))
def test_noise_decreases_and_the_last_stage_is_finest(step_count, scale_count, order):
    stages = build_schedule(step_count, scale_count, order)
    levels = [stage.noise_level for stage in stages]
    assert stages[-1].scale == scale_count - 1
    assert levels == sorted(set(levels), reverse=True) and 0 < levels[-1] <= levels[0] <= 1


def test_herd_follows_equations_20_to_23():
    torch.manual_seed(0)
    herd = HERD(3, alpha=0.6, gamma=0.25).double()
    estimate, memory, coarser = torch.rand(3, 1, 3, 2, 2, dtype=torch.float64)
    w1, b1, w2, b2 = (weight.detach().squeeze().numpy() for weight in herd.parameters())
    gated, new_memory = (maps.detach() for maps in herd(estimate, memory, coarser))
    for y, x in np.ndindex(2, 2):
        p, m, u = (maps[0, :, y, x].numpy() for maps in (estimate, memory, coarser))
        prior = 0.6 * u + 0.4 * m
        gate = 1 / (1 + np.exp(-(w2 @ np.maximum(w1 @ np.concatenate([p, prior]) + b1, 0) + b2)))
        output = gate * p + (1 - gate) * prior
        np.testing.assert_allclose(gated[0, :, y, x], output)
        np.testing.assert_allclose(new_memory[0, :, y, x], 0.25 * prior + 0.75 * output)
    torch.testing.assert_close(herd(estimate, None, None), (estimate, estimate))


def test_a_step_matches_manual_calculation():
    def make_pixel(*values):
        return torch.tensor(values).view(1, -1, 1, 1)

    noise_levels = []

    def denoise(noisy, level):
        noise_levels.append(level.item())
        return noisy - make_pixel(0.4, 0.1, -0.1)

    state = State(make_pixel(0.7, 0.2, 0.1), 0, {})
    estimate, state = advance(state, Stage(0, 0, 0.5), make_pixel(1.0, -1.0, 0.0), denoise)
    torch.testing.assert_close(
        estimate, make_pixel(0.6, -0.1, 0.2)
    )  # From the clamped (1, 0, 0.1).
    torch.testing.assert_close(state.prediction, make_pixel(0.75, 0, 0.25))
    assert noise_levels == [0.5]


@pytest.mark.parametrize("gates_mse", [True, False])
def test_gates_mse_selects_the_gated_or_raw_estimate(gates_mse):
    torch.manual_seed(0)
    herd, (output, memory, previous) = HERD(3, gates_mse=gates_mse), torch.rand(3, 1, 3, 2, 2)
    arguments = (State(previous, 0, {0: memory}), Stage(1, 0, 0.5), torch.zeros(1, 3, 2, 2))
    estimate, state = advance(*arguments, lambda *_: output, herd)
    gated = herd(output, memory, None)[0]
    torch.testing.assert_close(estimate, gated if gates_mse else output)
    torch.testing.assert_close(state.prediction, gated / gated.sum(1, keepdim=True))
    estimate.sum().backward()
    assert all(parameter.grad is not None for parameter in herd.parameters())


def test_the_first_state_is_uniform():
    values = build_initial_state(draw_noise_patterns(1, 8), Stage(0, 0, 1)).prediction
    fractions = values.histc(4, 0, 1) / values.numel()
    torch.testing.assert_close(fractions, torch.full((4,), 0.25), atol=0.01, rtol=0)


def test_noise_depends_on_the_sample_and_not_the_batch():
    batch_noise = draw_training_noise([7, 1 << 40], 3, (2, 4, 4), torch.device("cpu"))
    assert torch.equal(
        batch_noise[1], draw_training_noise([1 << 40], 3, (2, 4, 4), torch.device("cpu"))[0]
    )
    assert not torch.equal(
        batch_noise, draw_training_noise([7, 1 << 40], 4, (2, 4, 4), torch.device("cpu"))
    )
    pattern = draw_noise_patterns(1, 2)[0]
    assert torch.equal(repeat_pattern(pattern, 2, (70, 9))[1], pattern.repeat(1, 2, 1)[:, :70, :9])
