"""Batched K-means on the device, and the gap statistic (LULC-SegNet, eq. 13)."""

import torch
from torch import Tensor


def assign_clusters(points: Tensor, centroids: Tensor) -> Tensor:
    """The nearest of (B, k, d) centroids for each of (B, n, d) points."""
    squares = centroids.square().sum(-1)[:, None]
    return torch.baddbmm(squares, points, centroids.mT, alpha=-2).argmin(-1)


def initialise_centroids(points: Tensor, cluster_count: int) -> Tensor:
    """Deterministic centroids: the means of equal slices along the first PCA axis."""
    centred = points - points.mean(1, keepdim=True)
    axis = centred.square().mean(1, keepdim=True).sqrt().mT
    for _ in range(4):
        axis = torch.nn.functional.normalize(centred.mT @ (centred @ axis), dim=1)
    rank = (centred @ axis)[..., 0].argsort(stable=True).argsort()
    slices = rank * cluster_count // points.shape[1]
    return _compute_means(points, slices, points[:, :1].expand(-1, cluster_count, -1))


def run_kmeans(points: Tensor, centroids: Tensor, iterations: int = 10) -> Tensor:
    """Lloyd's algorithm from initial ``centroids``. An empty cluster keeps its centroid."""
    for _ in range(iterations):
        centroids = _compute_means(points, assign_clusters(points, centroids), centroids)
    return centroids


def _compute_means(points: Tensor, clusters: Tensor, fallback: Tensor) -> Tensor:
    cluster_indices = torch.arange(fallback.shape[1], device=points.device)
    membership = (clusters[:, None] == cluster_indices[:, None]).to(points.dtype)
    sizes = membership.sum(-1, keepdim=True)
    return torch.where(sizes > 0, membership @ points / sizes.clamp(min=1), fallback)


def compute_inertia(points: Tensor, centroids: Tensor) -> Tensor:
    """Each batch entry's sum of squared distances to the nearest centroid."""
    return torch.cdist(points, centroids).amin(-1).square().sum(-1)


def compute_gap_statistic(
    points: Tensor, max_cluster_count: int, reference_count: int = 8, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """The gap of (n, d) points for k = 1 to ``max_cluster_count``, and its standard error.

    The references are uniform in the box along the points' principal axes (Tibshirani et al.).
    """
    generator = torch.Generator().manual_seed(seed)
    centred = points.float().cpu() - points.float().cpu().mean(0)
    rotated = centred @ torch.linalg.svd(centred, full_matrices=False).Vh.T
    low, high = rotated.aminmax(dim=0)
    uniform = low + (high - low) * torch.rand(reference_count, *rotated.shape, generator=generator)
    point_sets = torch.cat([rotated[None], uniform])
    log_inertias = torch.stack(
        [_compute_min_inertia(point_sets, k, generator) for k in range(1, max_cluster_count + 1)]
    )
    log_inertias = log_inertias.clamp(min=1e-12).log()
    return log_inertias[:, 1:].mean(1) - log_inertias[:, 0], log_inertias[:, 1:].std(1) * (
        1 + 1 / reference_count
    ) ** 0.5


def choose_cluster_count(gaps: Tensor, errors: Tensor) -> int:
    """The smallest k whose gap is within a standard error of the largest gap."""
    best = gaps.argmax()
    return int((gaps >= gaps[best] - errors[best]).nonzero()[0]) + 1


def _compute_min_inertia(
    point_sets: Tensor, cluster_count: int, generator: torch.Generator
) -> Tensor:
    """The best of three runs with k-means++ initialisation."""
    inertias = []
    for _ in range(3):
        centroids, sampling_weights = point_sets[:, :0], torch.ones(point_sets.shape[:2])
        for _ in range(cluster_count):
            indices = torch.multinomial(sampling_weights, 1, generator=generator)[..., None]
            centroids = torch.cat([centroids, point_sets.take_along_dim(indices, 1)], 1)
            sampling_weights = torch.cdist(point_sets, centroids).amin(-1).square() + 1e-12
        inertias.append(compute_inertia(point_sets, run_kmeans(point_sets, centroids)))
    return torch.stack(inertias).amin(0)
