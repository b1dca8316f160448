"""Old maps simulated from labels, and the simple controls for old maps and for clicks."""

import cv2
import numpy as np
from scipy import ndimage

from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.guidance.windows import blur


def shift(classes, rows, columns):
    """Move by offsets in pixels, which may be arrays, and repeat the border."""
    y, x = np.indices(classes.shape)
    y, x = np.rint(y - rows).astype(int), np.rint(x - columns).astype(int)
    return classes[y.clip(0, classes.shape[0] - 1), x.clip(0, classes.shape[1] - 1)]


def draw_smooth_noise(shape, sigma, rng):
    noise = ndimage.gaussian_filter(rng.standard_normal(-(-np.array(shape) // 8)), sigma / 8)
    return cv2.resize(noise / noise.std(), shape[::-1], interpolation=cv2.INTER_CUBIC)


def replace_blobs(classes, rng):
    """Replace smooth blobs on a tenth of the area by the map from 200 px away."""
    noise = draw_smooth_noise(classes.shape, 24, rng)
    return np.where(noise > np.quantile(noise, 0.9), np.roll(classes, 200, 1), classes)


def replace_objects(classes, rng):
    """Give a tenth of the patches of 150 to 15,000 px another class, as if they were new."""
    result, values = classes.copy(), np.unique(classes[classes != IGNORE])
    for value in values:
        patches, _ = ndimage.label(classes == value)
        areas = np.bincount(patches.ravel())
        for index in np.flatnonzero((areas >= 150) & (areas <= 15_000)):
            if index and rng.random() < 0.1:
                is_patch = patches == index
                border = classes[ndimage.binary_dilation(is_patch) & ~is_patch]
                result[is_patch] = np.bincount(border).argmax()
    return result


def remove_first_class(classes, rng):
    """Fill two fifths of the patches of class 0 with their surroundings, as if they were new."""
    patches, count = ndimage.label(classes == 0)
    is_removed = (rng.random(count + 1) < 0.4)[patches] & (patches > 0)
    nearest = ndimage.distance_transform_edt(classes == 0, None, False, True)
    return np.where(is_removed, classes[tuple(nearest)], classes)


def simulate_old_maps(labels, seed):
    """Return each trial's prior, and the mask of its planted changes."""
    rng = np.random.default_rng(seed)
    blobs, objects = replace_blobs(labels, rng), replace_objects(labels, rng)
    drift = [offset + 2 * draw_smooth_noise(labels.shape, 300, rng) for offset in (-9, 6)]
    old_map = cv2.medianBlur(shift(blobs, 3, -2), 7)
    coarse = shift(blobs, 3, -2)[4::8, 4::8]
    removed = remove_first_class(labels, rng)
    is_left = np.arange(labels.shape[1]) < labels.shape[1] // 2
    return {
        "old map": (old_map, blobs != labels),
        "drifting offset": (cv2.medianBlur(shift(blobs, *drift), 7), blobs != labels),
        "new objects": (cv2.medianBlur(shift(objects, -4, 5), 3), objects != labels),
        "new first class": (shift(removed, 3, -2), removed != labels),
        "8 px cells": (cv2.resize(coarse, labels.shape[::-1], interpolation=6), blobs != labels),
        "left half": (np.where(is_left, old_map, IGNORE), (blobs != labels) & is_left),
        "first class": (np.where(old_map == 0, old_map, IGNORE), (blobs != labels) & (blobs == 0)),
        "useless": (np.roll(labels, (131, 200), (0, 1)), None),
    }


def encode_one_hot(classes, class_count):
    return classes == np.arange(class_count)[:, None, None]


def blend(log_probabilities, prior):
    votes = blur(encode_one_hot(prior, len(log_probabilities)), 3)
    return (log_probabilities + 5 * votes).argmax(0)


def blend_registered(log_probabilities, prior):
    """Move the prior by one offset within 6 px, and trust it where the model does not object."""
    predicted, offsets = log_probabilities.argmax(0), np.ndindex(13, 13)
    padded, (height, width) = np.pad(prior, 6, "edge"), prior.shape
    candidates = (padded[y : y + height, x : x + width] for y, x in offsets)
    prior = max(candidates, key=lambda candidate: np.count_nonzero(candidate == predicted))
    one_hot = encode_one_hot(prior, len(log_probabilities))
    trust = 1 / (1 + np.exp(-3 - blur((log_probabilities * one_hot).sum(0), 16)))
    return (log_probabilities + 7 * trust * blur(one_hot, 1.5)).argmax(0)


def paint_discs(log_probabilities, clicks):
    classes, (y, x) = log_probabilities.argmax(0), np.indices(log_probabilities.shape[1:])
    for row, column, value in clicks:
        classes[np.hypot(y - row, x - column) <= 24] = value
    return classes


def add_bumps(log_probabilities, clicks):
    logits, (y, x) = log_probabilities.copy(), np.indices(log_probabilities.shape[1:])
    for row, column, value in clicks:
        height = max(5, logits[:, row, column].max() - logits[value, row, column] + 1)
        logits[value] += height * np.exp(-((y - row) ** 2 + (x - column) ** 2) / (2 * 24**2))
    return logits.argmax(0)


def flood_fill(log_probabilities, clicks):
    predicted, (y, x) = log_probabilities.argmax(0), np.indices(log_probabilities.shape[1:])
    classes = predicted.copy()
    for row, column, value in clicks:
        doubt = log_probabilities.max(0) - log_probabilities[value]
        is_similar = (predicted == predicted[row, column]) & (doubt <= doubt[row, column] + 1)
        patches, _ = ndimage.label(is_similar & (np.hypot(y - row, x - column) <= 48))
        classes[patches == patches[row, column]] = value
    return classes
