"""Fits the weights of mmseg_diff/guidance/fusion.py to some models' training scenes.

    python benchmarks/fit_guidance.py CONFIG MODEL [CONFIG MODEL ...]

The old maps that it simulates differ in kind from those on which guidance.py evaluates.
"""

import argparse
from itertools import batched

import cv2
import guidance_trials as trials
import numpy as np
import torch
import torch.nn.functional as F
from mmseg.registry import DATASETS

from mmseg_diff.engine.configuration import load_config
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.guidance import fusion
from mmseg_diff.guidance.registration import RegisteredPrior
from mmseg_diff.guidance.windows import blur
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.stitching import predict_scene

MAX_SCENE_COUNT, MAX_SIDE = 16, 1280
# A model makes fewer errors on its training scenes than on others, so the fit trusts it too much.
# This logit in favour of the prior was chosen on validation scenes.
TRUST_OFFSET = 0.6


def iterate_training_scenes(config_path, model_path):
    """Yield log-probabilities, normalised pixels and labels."""
    dataset = DATASETS.build(load_config(config_path).train_dataloader.dataset)
    model = load_model(model_path).segmentor
    for scene in dataset.scenes[:: -(-len(dataset.scenes) // MAX_SCENE_COUNT)]:
        reader = dataset.readers[scene]
        region = reader.region.todict()
        region |= {key: min(region[key], MAX_SIDE) // 4 * 4 for key in ("width", "height")}
        window = type(reader.region)(**region)
        pixels, labels = torch.from_numpy(reader.read(window)), reader.labels.read(window)
        labels[labels >= model.num_classes] = IGNORE
        probabilities = predict_scene(WindowPredictor(model), pixels).clamp(min=1e-12)
        normalised = model.data_preprocessor.normalise(pixels[None])[0]
        yield probabilities.log().contiguous().numpy(), normalised.numpy(), labels


def simulate_prior(labels, class_count, rng):
    """Paste convex polygons from elsewhere, then shift and generalise."""
    prior = trials.replace_objects(labels, rng) if rng.random() < 0.5 else labels.copy()
    fraction = rng.uniform(0, 0.15)
    for _ in range(round(fraction * labels.size / 4000)):
        radius, centre = np.exp(rng.uniform(2.2, 4.2)), rng.random(2) * labels.shape[::-1]
        corners = cv2.convexHull((centre + rng.normal(0, radius, (7, 2))).astype(np.int32))
        mask = cv2.fillConvexPoly(np.zeros_like(labels), corners, 1) > 0
        prior[mask] = np.roll(labels, rng.integers(labels.shape), (0, 1))[mask]
    drifts = (rng.random() * trials.draw_smooth_noise(labels.shape, 100, rng) for _ in range(2))
    prior = trials.shift(prior, *(rng.uniform(-5, 5) + drift for drift in drifts))
    votes = trials.encode_one_hot(np.minimum(prior, class_count), class_count + 1)
    prior = blur(votes, rng.choice([0.4, 0.4, 1, 1.5, 2, 2.5, 3.5])).argmax(0).astype(np.uint8)
    return np.where(prior == class_count, np.uint8(IGNORE), prior)


def sample_prior_pixels(log_probabilities, pixels, labels, rng):
    """Return the features' sizes, and rows of features, logits, votes, labels and weights."""
    probabilities, class_count = np.exp(log_probabilities), len(log_probabilities)
    old_map, window = simulate_prior(labels, class_count, rng), [slice(0, n) for n in labels.shape]
    registered = RegisteredPrior(
        lambda *w: probabilities[:, *w], lambda *w: old_map[w], labels.shape
    )
    prior, match = registered.read(*window), registered.compute_match(*window, fusion.STRIDE)
    is_allowed = trials.encode_one_hot(prior, class_count) | (prior == IGNORE)
    features = fusion.compute_trust_features(log_probabilities, is_allowed, pixels, match)
    votes = np.stack([blur(is_allowed, sigma) for sigma in fusion.VOTE_WEIGHTS])
    logits, votes, labels, prior = (
        values[..., 2::4, 2::4] for values in (log_probabilities, votes, labels, prior)
    )
    # Pixels on which both maps agree are many and matter little, so fewer are drawn.
    weights = np.where(logits.argmax(0) == prior, 4.0, 1.0)
    is_drawn = (labels != IGNORE) & (prior != IGNORE) & (rng.random(labels.shape) < 0.1 / weights)
    arrays = np.concatenate(list(features.values())), logits, votes, labels, weights
    rows = [
        torch.from_numpy(np.moveaxis(values[..., is_drawn], -1, 0)).float() for values in arrays
    ]
    return {name: len(planes) for name, planes in features.items()}, rows


def minimise(compute_loss, parameters, step_count=1500):
    optimizer = torch.optim.Adam(parameters)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.12, total_steps=step_count)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        scheduler.step()


def draw_batch(tensors):
    indices = torch.randint(len(tensors[0]), (2048,))
    return [tensor[indices] for tensor in tensors]


def fit_trust(sizes, datasets):
    """Minimise the cross-entropy, with rare classes weighted up as they are in mIoU."""
    all_features = torch.cat([rows[0] for rows in datasets])
    mean, std = all_features.mean(0), all_features.std(0)
    mean[-1], std[-1] = 0, 1  # The constant.
    for _, _, _, labels, weights in datasets:
        weights *= torch.bincount(labels.long(), weights)[labels.long()] ** -0.5
    trust, votes = torch.zeros(len(mean)), torch.tensor([5.0, 0.0])
    temperature = torch.ones(())

    def compute_loss():
        total = 1e-6 * trust.square().sum()
        for features, logits, prior, labels, weights in map(draw_batch, datasets):
            gain = ((features - mean) / std @ trust).sigmoid()[:, None] * (prior.mT @ votes)
            losses = F.cross_entropy((logits + gain) * temperature, labels.long(), reduction="none")
            total = total + losses @ weights / weights.sum()
        return total

    minimise(compute_loss, [values.requires_grad_() for values in (trust, votes, temperature)])
    weights = trust.detach() / std
    weights[-1] += TRUST_OFFSET - weights @ mean
    groups = zip(sizes, weights.split(list(sizes.values())), strict=True)
    print("TRUST_WEIGHTS =", {name: round_values(values) for name, values in groups})
    print("VOTE_WEIGHTS =", dict(zip(fusion.VOTE_WEIGHTS, round_values(votes), strict=True)))


def round_values(values):
    return tuple(round(value, 2) for value in values.tolist())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", metavar="CONFIG MODEL")
    rng, prior_datasets = np.random.default_rng(0), []
    torch.manual_seed(0)
    for paths in batched(parser.parse_args().paths, 2):
        prior_rows = []
        for scene in iterate_training_scenes(*paths):
            for _ in range(3):
                sizes, rows = sample_prior_pixels(*scene, rng)
                prior_rows.append(rows)
        prior_datasets.append([torch.cat(parts) for parts in zip(*prior_rows, strict=True)])
    fit_trust(sizes, prior_datasets)


if __name__ == "__main__":
    main()
