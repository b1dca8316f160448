"""Kernel discrepancies between predicted and true class vectors, in time linear in pixels."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, override

import numpy as np
import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from torch import Tensor

from mmseg_diff.models.losses.base import PixelLoss, flatten_to_points, sum_by_class

# Eigenvectors with smaller eigenvalues would only amplify float32 rounding error.
_SMALLEST_EIGENVALUE = 1e-5
# The fused kernels unroll their loop over the classes.
_MAX_FUSED_CLASSES = 32


class KernelDiscrepancy(PixelLoss):
    """The unbiased squared MMD (PKDiff, eq. 28) over every valid pixel, for a radial kernel.

    The kernel mean of the predictions is projected on fixed points of the simplex (Nystrom).
    Those include its vertices, so the sums that involve labels are exact.

    Args:
        landmarks: The number of points. The default, up to 256, is within 1% at up to 8 classes.
    """

    def __init__(
        self,
        loss_weight: float = 1.0,
        sigma: float = 1.0,
        landmarks: int | None = None,
        loss_name: str | None = None,
    ) -> None:
        super().__init__(loss_weight, loss_name)
        self.sigma, self.landmarks = sigma, landmarks
        self._fused_passes: tuple[Callable, Callable] | None = None

    @override
    def compile(self, *arguments: Any, **options: Any) -> None:
        """Fuse each pass over the N x m kernel matrix, so that it is never materialised."""
        self._fused_passes = (
            torch.compile(_sum_fused, *arguments, **options),
            torch.compile(_multiply_fused, *arguments, **options),
        )

    @staticmethod
    def apply_kernel_(shifted: Tensor) -> Tensor:
        """The kernel of 1 + distance ** 2 / sigma ** 2, in place."""
        raise NotImplementedError

    @staticmethod
    def apply_decay_(kernel: Tensor) -> Tensor:
        """Minus twice the kernel's derivative by that argument, from its value, in place."""
        raise NotImplementedError

    def compute_loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        class_count = logits.shape[1]
        landmark_count = max(self.landmarks or min(8 * class_count**2, 256), class_count)
        landmarks, gram, whitening = _compute_basis(
            self.apply_kernel_, class_count, landmark_count, self.sigma, logits.device
        )
        class_fractions = sum_by_class(labels, weights, class_count)
        count = class_fractions.sum()
        class_fractions = class_fractions / count.clamp(min=1e-12)
        points = flatten_to_points(logits) / self.sigma
        passes = self._fused_passes if class_count <= _MAX_FUSED_CLASSES else None
        operands = (points, weights.flatten(), landmarks.to(points.dtype), type(self))
        sums = _KernelSums.apply(*operands, *passes or (_sum_chunked, _multiply_chunked))
        predicted, target = sums / count.clamp(min=1e-12), gram[:, :class_count] @ class_fractions
        biased = ((predicted - target) @ whitening).square().sum()
        # Eq. 28 leaves out each pixel's kernel with itself, which is one.
        within_terms = biased + 2 * predicted[:class_count] @ class_fractions
        return (biased + (within_terms - 2) / (count - 1).clamp(min=1)) * (count > 1)


@MODELS.register_module()
class PKDLoss(KernelDiscrepancy):
    """Projection kernel discrepancy: the Gaussian MMD, averaged over all projections (eq. 26)."""

    default_name = "loss_pkd"

    @staticmethod
    def apply_kernel_(shifted: Tensor) -> Tensor:
        return shifted.rsqrt_()

    @staticmethod
    def apply_decay_(kernel: Tensor) -> Tensor:
        return kernel.pow_(3)


@MODELS.register_module()
class GaussianMMDLoss(KernelDiscrepancy):
    """The plain Gaussian MMD that PKDiff's Table 5 compares with."""

    default_name = "loss_mmd"

    @staticmethod
    def apply_kernel_(shifted: Tensor) -> Tensor:
        return shifted.sub_(1).mul_(-0.5).exp_()

    @staticmethod
    def apply_decay_(kernel: Tensor) -> Tensor:
        return kernel


@cache
def _compute_basis(
    apply_kernel_: Callable, class_count: int, count: int, sigma: float, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The landmarks over sigma, their Gram matrix and its inverse root, in float64."""
    # Squaring moves the draws towards the edges of the simplex, where predictions cluster.
    draws = np.random.RandomState(0).exponential(size=(count - class_count, class_count)) ** 2
    points = np.vstack([np.eye(class_count), draws / draws.sum(1, keepdims=True)])
    landmarks = torch.from_numpy(points / sigma).to(device)
    gram = apply_kernel_(1 + (landmarks[:, None] - landmarks).square().sum(-1))
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    is_significant = eigenvalues > _SMALLEST_EIGENVALUE
    return landmarks, gram, eigenvectors[:, is_significant] / eigenvalues[is_significant].sqrt()


class _KernelSums(torch.autograd.Function):
    """Each landmark's weighted kernel sum over the points. The N x m matrix is never held whole."""

    @staticmethod
    def forward(
        ctx: Any,
        points: Tensor,
        weights: Tensor,
        landmarks: Tensor,
        loss_type: Any,
        sum_kernel: Callable,
        multiply_decay: Callable,
    ) -> Tensor:
        ctx.save_for_backward(points, weights, landmarks)
        ctx.loss_type, ctx.multiply_decay = loss_type, multiply_decay
        return sum_kernel(points.detach(), weights, landmarks, loss_type)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        points, weights, landmarks = ctx.saved_tensors
        factors = (F.pad(landmarks, (0, 1), value=1) * output_gradient[:, None]).to(points.dtype)
        moments = ctx.multiply_decay(points.detach(), factors, landmarks, ctx.loss_type)
        return (moments[:, :-1] - moments[:, -1:] * points) * weights[:, None], *[None] * 5


def _sum_fused(points: Tensor, weights: Tensor, landmarks: Tensor, loss_type: Any) -> Tensor:
    return (weights[:, None] * _broadcast_kernel(points, landmarks, loss_type)).sum(0).double()


def _multiply_fused(points: Tensor, factors: Tensor, landmarks: Tensor, loss_type: Any) -> Tensor:
    decay = loss_type.apply_decay_(_broadcast_kernel(points, landmarks, loss_type))
    return torch.stack([(decay * column).sum(1) for column in factors.unbind(1)], 1)


def _broadcast_kernel(points: Tensor, landmarks: Tensor, loss_type: Any) -> Tensor:
    """The kernel matrix from pointwise operations, which Inductor fuses into a reduction."""
    squares = [(points[:, i, None] - landmarks[:, i]).square() for i in range(points.shape[1])]
    return loss_type.apply_kernel_(1 + sum(squares))


def _sum_chunked(points: Tensor, weights: Tensor, landmarks: Tensor, loss_type: Any) -> Tensor:
    chunks = _iterate_kernel_chunks(points, landmarks, loss_type)
    return sum((weights[rows] @ kernel).double() for rows, kernel in chunks)  # type: ignore[return-value]


def _multiply_chunked(points: Tensor, factors: Tensor, landmarks: Tensor, loss_type: Any) -> Tensor:
    product = points.new_empty(len(points), factors.shape[1])
    for rows, kernel in _iterate_kernel_chunks(points, landmarks, loss_type):
        torch.mm(loss_type.apply_decay_(kernel), factors, out=product[rows])
    return product


def _iterate_kernel_chunks(
    points: Tensor, landmarks: Tensor, loss_type: Any
) -> Iterator[tuple[slice, Tensor]]:
    """Row blocks of the kernel matrix, sized for a CPU's cache or for few GPU launches."""
    # One product of (x, |x| ** 2, 1) and (-2 z, 1, |z| ** 2 + 1) gives 1 + |x - z| ** 2.
    left = F.pad(torch.cat([points, points.square().sum(1, keepdim=True)], 1), (0, 1), value=1)
    squares = landmarks.square().sum(1, keepdim=True)
    right = torch.cat([-2 * landmarks, torch.ones_like(squares), squares + 1], 1).T.contiguous()
    chunk_size = max((1 << 26 if points.is_cuda else 1 << 18) // len(landmarks), 1)
    for start in range(0, len(points), chunk_size):
        rows = slice(start, start + chunk_size)
        yield rows, loss_type.apply_kernel_(left[rows] @ right)
