from copy import deepcopy

import pytest
import torch
from timm.optim import Muon

from mmseg_diff.engine import MuonAdamW


@pytest.mark.parametrize("bf16", [False, True])
def test_small_matrices_step_as_in_timms_muon_and_the_rest_as_in_adamw(bf16, monkeypatch):
    monkeypatch.setattr("mmseg_diff.engine.muon.has_fast_bf16", lambda _: bf16)
    torch.manual_seed(0)
    muon_shapes, adamw_shapes = (
        [(16, 16, 3, 3), (48, 20), (48, 20)],
        [(48,), (32, 1, 7, 7), (64, 64)],
    )
    initial_weights = [torch.randn(shape) for shape in muon_shapes + adamw_shapes]
    actual_weights = [
        initial.clone(memory_format=torch.preserve_format) for initial in initial_weights
    ]
    actual_weights[0] = actual_weights[0].contiguous(memory_format=torch.channels_last)
    expected_weights = [initial.flatten(1).clone() for initial in initial_weights[:3]] + deepcopy(
        initial_weights[3:]
    )
    settings = dict(lr=0.01, weight_decay=0.1)
    optimisers = [
        MuonAdamW(actual_weights, largest=4000, **settings),
        Muon(expected_weights[:3], momentum=0.9, nesterov=True, **settings),
        torch.optim.AdamW(expected_weights[3:], **settings),
    ]
    for _ in range(4):
        for actual, expected in zip(actual_weights, expected_weights, strict=True):
            actual.grad = torch.randn_like(actual)
            expected.grad = actual.grad.reshape(expected.shape).clone()
        for optimiser in optimisers:
            optimiser.step()
    for actual, expected, initial in zip(
        actual_weights, expected_weights, initial_weights, strict=True
    ):
        assert (actual - expected.view(actual.shape)).norm() < 0.04 * (actual - initial).norm()
    torch.testing.assert_close(actual_weights[3:], expected_weights[3:], atol=0, rtol=0)
