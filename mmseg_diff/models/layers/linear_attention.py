"""Attention in time and memory linear in pixels (P-MSDiff, eq. 12-14)."""

from torch import Tensor, nn


def apply_linear_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Eq. 12 on (..., d, n) tensors: queries are normalised over d, and keys over n."""
    return (value @ key.softmax(-1).mT) @ query.softmax(-2)


def apply_cross_bridge_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Eq. 14 on (..., d, n) tensors, without forming the n x n bridge Q' = rho(Q) rho(Q)^T.

    Eq. 13 has the transpose on the other factor, which would not fit eq. 14. A row of Q' sums to
    about n / d, so we divide by that; otherwise the output would grow with the window.
    """
    depth, token_count = query.shape[-2:]
    query = query.softmax(-2)
    bridged = (value @ (query * (depth / token_count)).mT) @ (query @ key.softmax(-1).mT)
    return bridged @ query


ATTENTIONS = {"linear": apply_linear_attention, "cbla": apply_cross_bridge_attention}


class AttentionBlock(nn.Module):
    """Pre-normed residual attention over all the pixels of a map."""

    def __init__(self, channels: int, kind: str, heads: int = 4, depth: int = 32) -> None:
        super().__init__()
        self.attend, self.heads = ATTENTIONS[kind], heads
        self.norm = nn.GroupNorm(1, channels)
        self.to_qkv = nn.Linear(channels, 3 * heads * depth, bias=False)
        self.project = nn.Linear(heads * depth, channels)

    def forward(self, maps: Tensor) -> Tensor:
        batch_size, _, height, width = maps.shape
        # Multiplying from the left puts the pixels last, where both softmaxes are fastest.
        qkv = self.to_qkv.weight.expand(batch_size, -1, -1) @ self.norm(maps).flatten(2)
        attended = self.attend(*qkv.view(batch_size, 3, self.heads, -1, height * width).unbind(1))
        tokens = self.project(attended.flatten(1, 2).mT)
        return maps + tokens.view(batch_size, height, width, -1).permute(0, 3, 1, 2)
