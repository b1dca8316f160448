"""Hierarchical EMA-gated recursive denoising (PKDiff, eq. 20-23)."""

import torch
from torch import Tensor, nn


class HERD(nn.Module):
    """Blends each estimate with a running memory of its scale. One gate serves all scales.

    Args:
        alpha: The weight of the coarser scale's output in the prior (eq. 23).
        gamma: The memory's EMA decay (eq. 22). The paper gives no value.
        gates_mse: Compute the MSE on the gated estimate. False uses the denoiser's output, as in
            eq. 29, and only the other losses train the gate.
    """

    def __init__(
        self,
        num_classes: int,
        alpha: float = 0.6,
        gamma: float = 0.5,
        channels: int = 16,
        gates_mse: bool = True,
    ) -> None:
        super().__init__()
        self.alpha, self.gamma, self.gates_mse = alpha, gamma, gates_mse
        gate_output = nn.Conv2d(channels, num_classes, 1)
        # The initial gate favours the estimate, so that the gradient reaches the denoiser.
        nn.init.constant_(gate_output.bias, 2.0)  # type: ignore[arg-type]
        self.gate = nn.Sequential(nn.Conv2d(2 * num_classes, channels, 1), nn.ReLU(), gate_output)

    def forward(
        self, estimate: Tensor, memory: Tensor | None, coarser: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The gated estimate and the new memory. All maps are (B, C, H, W).

        Args:
            memory: None on the first visit to a scale, where it starts as the estimate.
            coarser: The upsampled output of the previous stage, if its scale is coarser.
        """
        if memory is None:
            memory = estimate
        if coarser is not None:
            memory = torch.lerp(memory, coarser, self.alpha)
        gate = self.gate(torch.cat([estimate, memory], 1)).to(estimate.dtype).sigmoid()
        gated = torch.lerp(memory, estimate, gate)
        return gated, torch.lerp(gated, memory, self.gamma)
