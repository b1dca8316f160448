import pytest
import torch
from mmengine.optim import OptimWrapper

from mmseg_diff.engine import StretchedLR

pytestmark = pytest.mark.usefixtures("mmseg_scope")

BASE_RATES = (0.1, 0.01)
SCHEDULERS = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, begin=0, end=100),
    dict(type="PolyLR", eta_min=1e-4, power=0.9, by_epoch=False, begin=100, end=1000),
]


def build_scheduler(max_iters):
    groups = [dict(params=[torch.zeros(1)], lr=rate) for rate in BASE_RATES]
    wrapper = OptimWrapper(torch.optim.SGD(groups))
    return StretchedLR(wrapper, SCHEDULERS, 1000, end=max_iters, by_epoch=False)


def collect_rates(scheduler, step_count):
    rates = []
    for _ in range(step_count):
        rates += scheduler.optimizer.get_lr()["lr"]
        scheduler.optimizer.step()
        scheduler.step()
    return rates


def compute_reference_rate(base_rate, step):
    if step < 100:
        return base_rate * (0.01 + 0.99 * step / 99)
    return (base_rate - 1e-4) * (1 - (step - 100) / 899) ** 0.9 + 1e-4


@pytest.mark.parametrize("max_iters", [1, 2, 40, 2000])
def test_rates_follow_the_closed_form_at_any_length(max_iters):
    steps = [step * 1000 // max_iters for step in range(max_iters)]
    expected = [
        compute_reference_rate(base_rate, step) for step in steps for base_rate in BASE_RATES
    ]
    assert collect_rates(build_scheduler(max_iters), max_iters) == pytest.approx(expected)


def test_resuming_with_more_iterations_follows_the_longer_schedule():
    first, resumed = build_scheduler(20), build_scheduler(40)
    collect_rates(first, 10)
    resumed.load_state_dict(first.state_dict())
    expected = collect_rates(build_scheduler(40), 40)[11 * len(BASE_RATES) :]
    assert collect_rates(resumed, 30)[len(BASE_RATES) :] == expected
