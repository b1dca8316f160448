"""Fusion of a registered old map with the model's map, weighted by a local estimate of trust.

Where the old map is current, its class boundaries lie on the model's, even if the two disagree on
the classes. Where the ground has changed, they do not. ``benchmarks/fit_guidance.py`` fits the
weights, which depend on neither the model nor its classes.

``is_allowed`` is a (C, h, w) mask of the classes that agree with the prior: one where it names a
class, and all where it has no information.
"""

import cv2
import numpy as np
from scipy.special import expit

from mmseg_diff.guidance.windows import blur, enlarge, pool

STRIDE = 4
#: The context in pixels on which a pixel's result depends.
FUSION_MARGIN, CHANGE_MARGIN = 64, 4
#: The sigmas in pixels over which each feature is averaged.
FEATURE_SIGMAS = (6, 16)
#: The logit of trust is a weighted sum, with one weight for each of a feature's planes.
TRUST_WEIGHTS: dict[str, tuple[float, ...]] = {
    "confidence": (-1.98, -0.24),
    "prior_edges": (1.09, -21.15),
    "model_edges": (1.11, -11.56),
    "image_edges": (-1.76, -0.92),
    "shared_edges": (-1.49, 15.73),
    "visible_prior_edges": (6.05, 20.38),
    "edge_recall": (-0.11, 1.06),
    "agreement_in_model_class": (3.17, 1.37),
    "log_agreement_in_model_class": (-0.49, 0.4),
    "agreement_in_prior_class": (-0.09, -6.33),
    "log_agreement_in_prior_class": (-0.79, 1.55),
    "on_prior_edge": (-2.74,),
    "match": (0.31,),
    "constant": (6.06,),
}
#: The sigma of each blur of the prior, and the logit that it adds to its class at full trust.
VOTE_WEIGHTS = {1.2: 9.41, 3.5: -2.6}
#: Between these results of ``RegisteredPrior.compute_match``, trust rises from none to full.
MATCH_RANGE = (0.1, 0.3)

_MIN_LOG_PROBABILITY, _OVERRULING_LOG_AGREEMENT = -8, -4.3
_MIN_CHANGE_PROBABILITY = 0.7


def compute_trust_features(
    log_probabilities: np.ndarray, is_allowed: np.ndarray, pixels: np.ndarray, match: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the (n, h / STRIDE, w / STRIDE) planes of each feature.

    Args:
        pixels: The normalised image and height.
        match: The result of ``RegisteredPrior.compute_match`` at ``STRIDE``.
    """
    logits = pool(np.maximum(log_probabilities, _MIN_LOG_PROBABILITY), 2)
    allowed, probabilities = pool(is_allowed, 2), np.exp(logits)
    probabilities /= probabilities.sum(0)
    agreement = (probabilities * allowed).sum(0)
    prior_gradient = _compute_gradient(blur(allowed, 0.7))
    prior_edges = _compute_norm(prior_gradient)
    alignment = np.einsum("dchw,dchw->hw", prior_gradient, _compute_gradient(logits))
    image_edges = np.tanh(2 * _compute_norm(_compute_gradient(pool(pixels, 2))))
    planes = {
        "confidence": probabilities.max(0),
        "prior_edges": prior_edges,
        "model_edges": _compute_norm(_compute_gradient(probabilities)) * (allowed.min(0) < 1),
        "image_edges": image_edges,
        "shared_edges": prior_edges * np.tanh(2 * alignment / (prior_edges + 0.02)),
        "visible_prior_edges": prior_edges * image_edges,
    }
    features = {name: _average(pool(plane, 2)) for name, plane in planes.items()}
    features["edge_recall"] = features["shared_edges"] / (features["model_edges"] + 0.01)
    # These averages extend over the pixel's own class, and stop at its boundary.
    agreements = pool(np.stack([agreement, np.log(agreement)]), 2)
    for name, regions in (("model", pool(probabilities, 2)), ("prior", pool(allowed, 2))):
        weights = regions / np.maximum(regions.sum(0), 1) / (_average(regions) + 1e-3)
        for prefix, plane in zip(("", "log_"), agreements, strict=True):
            sums = _average(regions * plane)
            features[f"{prefix}agreement_in_{name}_class"] = (weights * sums).sum(1)
    return features | {
        "on_prior_edge": pool(prior_edges, 2)[None],
        "match": match[None],
        "constant": np.ones_like(match)[None],
    }


def _average(planes: np.ndarray) -> np.ndarray:
    return np.stack([blur(planes, sigma / STRIDE) for sigma in FEATURE_SIGMAS])


def _compute_gradient(planes: np.ndarray) -> np.ndarray:
    """Return the (2, C, h, w) central differences of (C, h, w) planes."""
    return np.array(
        [[cv2.Sobel(plane, -1, x, 1 - x, ksize=1, scale=0.5) for plane in planes] for x in (0, 1)]
    )


def _compute_norm(gradient: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("dchw,dchw->hw", gradient, gradient))


def fuse_prior(
    log_probabilities: np.ndarray, is_allowed: np.ndarray, pixels: np.ndarray, match: np.ndarray
) -> np.ndarray:
    """Return (C, h, w) logits. The arguments are those of :func:`compute_trust_features`."""
    features = compute_trust_features(log_probabilities, is_allowed, pixels, match)
    score = sum(np.tensordot(TRUST_WEIGHTS[name], planes, 1) for name, planes in features.items())
    trust = expit(score) * np.interp(match, MATCH_RANGE, (0, 1))
    # A new building is a small part of the scores above, so a firm objection overrules them.
    agreement = (np.exp(log_probabilities) * is_allowed).sum(0)
    log_agreement = pool(np.log(agreement.clip(np.exp(_MIN_LOG_PROBABILITY))), STRIDE)
    trust *= expit(
        2 * (blur(log_agreement, FEATURE_SIGMAS[0] / STRIDE) - _OVERRULING_LOG_AGREEMENT)
    )
    trust = enlarge(trust, STRIDE) * ~is_allowed.all(0)
    votes = is_allowed.astype(np.float32)
    return log_probabilities + trust * sum(w * blur(votes, s) for s, w in VOTE_WEIGHTS.items())


def find_changes(probabilities: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
    """Mask where the prior's class is improbable, without the slivers along moved boundaries."""
    is_changed = (probabilities * is_allowed).sum(0) < 1 - _MIN_CHANGE_PROBABILITY
    kernel = np.ones((CHANGE_MARGIN + 1, CHANGE_MARGIN + 1), np.uint8)
    return cv2.morphologyEx(is_changed.view(np.uint8), cv2.MORPH_OPEN, kernel).view(bool)
