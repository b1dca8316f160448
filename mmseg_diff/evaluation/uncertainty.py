"""Uncertainty measures, from 0 to 1, of (C, H, W) probabilities."""

import math

import torch
from torch import Tensor


def entropy(probabilities: Tensor) -> Tensor:
    """The softmax entropy, divided by its maximum."""
    return torch.special.entr(probabilities).sum(0) / math.log(len(probabilities))


def margin(probabilities: Tensor) -> Tensor:
    """One minus the difference between the two highest probabilities."""
    first, second = probabilities[0], torch.zeros_like(probabilities[0])
    for other in probabilities[1:]:
        first, second = first.maximum(other), second.maximum(first.minimum(other))
    return 1 - (first - second)


def doubt(probabilities: Tensor) -> Tensor:
    """One minus the highest probability, which is the model's estimate of its error rate."""
    return 1 - probabilities.amax(0)


MEASURES = {"doubt": doubt, "margin": margin, "entropy": entropy}
