"""LULC-SegNet's attention and clustering module (eq. 14)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmseg_diff.models.layers.kmeans import assign_clusters, initialise_centroids, run_kmeans
from mmseg_diff.models.layers.selective_kernel import SelectiveKernel
from mmseg_diff.resampling import resize

_SAMPLE_GRID_SIDE = 64


@torch.no_grad()
def cluster_features(maps: Tensor, cluster_count: int) -> tuple[Tensor, Tensor]:
    """Each image's (B, k, d) centroids, and the (B, H * W) cluster of each of its pixels.

    The centroids are fitted to a grid of about 64 x 64 pixels, in float32.
    """
    with torch.autocast(maps.device.type, enabled=False):
        step = max(min(maps.shape[2:]) // _SAMPLE_GRID_SIDE, 1)
        sample = maps[..., ::step, ::step].permute(0, 2, 3, 1).flatten(1, 2).float()
        centroids = run_kmeans(sample, initialise_centroids(sample, cluster_count))
        return centroids, assign_clusters(maps.permute(0, 2, 3, 1).flatten(1, 2).float(), centroids)


class AttentionClustering(nn.Module):
    """Replaces each pixel with its centroid, applies SK attention, and joins the scales.

    A linear projection reduces the channels first. It runs on the K centroids, not on each pixel.

    Args:
        clusters: K, or None to keep the features as they are.
    """

    def __init__(
        self, in_channels: Sequence[int], channels: int, clusters: int | None, attention: bool
    ) -> None:
        super().__init__()
        self.clusters = clusters
        self.narrow = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, channels)) for width in in_channels
        )
        self.attend = nn.ModuleList(
            SelectiveKernel(channels) if attention else nn.Identity() for _ in in_channels
        )
        self.join = nn.Conv2d(len(in_channels) * channels, channels, 1)

    def forward(self, levels: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        outputs = []
        for maps, narrow, attend in zip(levels, self.narrow, self.attend, strict=True):
            if self.clusters is None:
                pixels = narrow(maps.permute(0, 2, 3, 1))
            else:
                centroids, cluster_indices = cluster_features(maps, self.clusters)
                membership = F.one_hot(cluster_indices, self.clusters).float()
                pixels = (membership @ narrow(centroids)).unflatten(1, maps.shape[2:])
            attended = attend(pixels.permute(0, 3, 1, 2))
            outputs.append(resize(F.avg_pool2d(attended, max(maps.shape[2] // size[0], 1)), size))
        return self.join(torch.cat(outputs, 1))
