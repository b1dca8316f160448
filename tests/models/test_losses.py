import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from mmseg_diff.models import (
    ClassDiceLoss,
    GaussianMMDLoss,
    PKDLoss,
    SlicedMMDLoss,
    SlicedWassersteinLoss,
    SoftmaxFocalLoss,
)

LOSSES = [
    PKDLoss,
    GaussianMMDLoss,
    SlicedMMDLoss,
    SlicedWassersteinLoss,
    ClassDiceLoss,
    SoftmaxFocalLoss,
]


def make_batch(classes, logit_scale=2.0, target_boost=0.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    class_weights = torch.rand(classes, generator=generator) + 0.05
    labels = torch.multinomial(class_weights, 2 * 24 * 24, True, generator=generator).view(
        2, 24, 24
    )
    logits = logit_scale * torch.randn(2, classes, 24, 24, generator=generator)
    logits += target_boost * F.one_hot(labels, classes).permute(0, 3, 1, 2)
    labels[0, :5] = 255
    return logits.requires_grad_(), labels


def get_valid_vectors(logits, labels):
    valid = labels != 255
    predicted = logits.double().softmax(1).permute(0, 2, 3, 1)[valid]
    return predicted, F.one_hot(labels[valid], logits.shape[1]).double()


def compute_equation_28(x, y, kernel):
    def compute_kernel_matrix(a, b):
        return kernel((a[:, None] - b).square().sum(-1))

    n = len(x)
    within = sum(
        compute_kernel_matrix(z, z).sum() - compute_kernel_matrix(z, z).trace() for z in (x, y)
    )
    return within / (n * (n - 1)) - 2 * compute_kernel_matrix(x, y).mean()


@pytest.mark.parametrize("classes", [2, 3, 4, 6, 8])
@pytest.mark.parametrize("logit_scale, target_boost", [(0.3, 0), (2, 0), (1, 4), (3, 8)])
@pytest.mark.parametrize(
    "loss_type, kernel",
    [(PKDLoss, lambda d: (1 + d) ** -0.5), (GaussianMMDLoss, lambda d: (-d / 2).exp())],
)
def test_value_and_gradient_match_the_quadratic_formula(
    classes, logit_scale, target_boost, loss_type, kernel
):
    logits, labels = make_batch(classes, logit_scale, target_boost)
    value, expected_value = (
        loss_type()(logits, labels),
        compute_equation_28(*get_valid_vectors(logits, labels), kernel),
    )
    (gradient,), (expected,) = (torch.autograd.grad(v, logits) for v in (value, expected_value))
    assert value.item() == pytest.approx(expected_value.item(), rel=0.01)
    assert (gradient - expected).norm() < 0.01 * expected.norm()


def test_pkd_with_another_sigma_under_autocast():
    logits, labels = make_batch(4)
    expected_value = compute_equation_28(
        *get_valid_vectors(logits, labels), lambda d: (1 + d / 0.25) ** -0.5
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert PKDLoss(3, sigma=0.5)(logits, labels).item() == pytest.approx(
            3 * expected_value.item(), rel=0.01
        )


def test_the_pkd_kernel_is_the_mean_over_projections():
    random = np.random.default_rng(0)
    differences = random.dirichlet(np.full(6, 0.3), 10) - random.dirichlet(np.full(6, 0.3), 10)
    average = np.exp(-((random.normal(size=(200_000, 6)) @ differences.T) ** 2) / 2).mean(0)
    closed_form = PKDLoss.apply_kernel_(torch.from_numpy(1 + (differences**2).sum(1)))
    np.testing.assert_allclose(closed_form, average, atol=3e-3)


def test_sliced_losses_along_one_direction():
    logits, labels = make_batch(5)
    x, y = get_valid_vectors(logits.detach(), labels)
    direction = torch.tensor([1.5, -2.0, 0.3, 0.8, -0.4], dtype=torch.float64)
    expected_value = compute_equation_28(
        x @ direction[:, None], y @ direction[:, None], lambda d: (-d / 2).exp()
    )
    assert SlicedMMDLoss().compute_distance(x, y.argmax(1), direction).item() == pytest.approx(
        expected_value.item(), rel=1e-4
    )
    # Against one class, the 2-Wasserstein distance is the root mean square difference.
    unit, constant_labels = direction / direction.norm(), torch.zeros(len(x), dtype=torch.long)
    compute_distance = SlicedWassersteinLoss().compute_distance
    torch.testing.assert_close(
        compute_distance(x, constant_labels, direction), (x @ unit - unit[0]).square().mean()
    )
    assert compute_distance(y.flip(0), y.argmax(1), direction) == 0
    x, y = x[::8], y[::8]
    costs = ((x @ unit)[:, None] - y @ unit).square()
    optimal_cost = costs[linear_sum_assignment(costs)].mean()
    torch.testing.assert_close(compute_distance(x, y.argmax(1), direction), optimal_cost)


@given(st.integers(2, 8), st.integers(0, 99), st.booleans())
def test_dice_class_by_class(classes, seed, squared):
    logits, labels = make_batch(classes, seed=seed)
    x, y = (vectors.detach().numpy() for vectors in get_valid_vectors(logits, labels))
    scores = [
        2 * p @ t / ((p**2 if squared else p).sum() + t.sum())
        for p, t in zip(x.T, y.T, strict=True)
        if t.any()
    ]
    value = ClassDiceLoss(squared=squared)(logits, labels).item()
    assert value == pytest.approx(1 - np.mean(scores), rel=1e-4)


@given(st.integers(2, 8), st.integers(0, 99))
def test_focal_loss(classes, seed):
    logits, labels = make_batch(classes, seed=seed)
    x, y = get_valid_vectors(logits, labels)
    target_probability = (x * y).sum(1)
    torch.testing.assert_close(
        SoftmaxFocalLoss()(logits, labels),
        (-((1 - target_probability) ** 2) * target_probability.log()).mean().float(),
    )
    torch.testing.assert_close(
        SoftmaxFocalLoss(gamma=0)(logits, labels), F.cross_entropy(logits, labels, ignore_index=255)
    )


@pytest.mark.parametrize("loss_type", LOSSES)
@pytest.mark.parametrize("valid", [0, 1, 2])
def test_losses_are_finite_with_few_labelled_pixels(loss_type, valid):
    logits, labels = make_batch(3)
    labels.view(-1)[:] = 255
    labels.view(-1)[:valid] = 1
    value = loss_type()(logits, labels, weight=None, ignore_index=255)
    value.backward()
    assert value.isfinite() and logits.grad.isfinite().all()
    assert not logits.grad.permute(0, 2, 3, 1)[labels == 255].any()


@pytest.mark.parametrize("loss_type", [PKDLoss, GaussianMMDLoss])
def test_fused_passes_equal_chunked_ones(loss_type, device):
    """Inductor takes too long on a CPU, so there the traced graphs run as they are."""
    chunked, fused = loss_type(), loss_type()
    fused.compile(backend="inductor" if device == "cuda" else "eager", dynamic=False)
    logits = (3 * torch.randn(2, 6, 40, 40, device=device)).requires_grad_()
    labels = torch.randint(3, (2, 40, 40), device=device)
    labels[:, :5] = 255
    expected, actual = (loss(logits, labels) for loss in (chunked, fused))
    assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
    expected, actual = (torch.autograd.grad(value, logits)[0] for value in (expected, actual))
    assert (actual - expected).norm() < 1e-3 * expected.norm()
