"""Maps a config's test scenes to measure the effects of steps, window borders and the tuned path.

    python benchmarks/map_quality.py CONFIG MODEL [--steps N ...]

It also measures how well each uncertainty measure detects errors. It needs scikit-learn, from the
``dev`` extra.
"""

import argparse

import numpy as np
import torch
from mmseg.registry import DATASETS
from sklearn.metrics import roc_auc_score

from mmseg_diff.comparison.cost import measure_cost
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.evaluation.scores import (
    compute_confusion_matrix,
    compute_scores,
    count_boundary_pixels,
)
from mmseg_diff.evaluation.uncertainty import MEASURES
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.stitching import predict_scene
from mmseg_diff.process import tune_allocator

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BORDER_DISTANCE = 8


def compute_border_mask(axis):
    """Mask the pixels within BORDER_DISTANCE of a window edge that is inside the scene."""
    mask = np.zeros(axis.length, bool)
    for edge in {*axis.starts, *(start + axis.window for start in axis.starts)}:
        if 0 < edge < axis.length:
            mask[max(edge - BORDER_DISTANCE, 0) : edge + BORDER_DISTANCE] = True
    return mask


def iterate_predictions(predictor, dataset):
    """Yield each scene's labels and probabilities."""
    for index in range(len(dataset)):
        item = dataset[index]
        scene = torch.from_numpy(item["img"]).permute(2, 0, 1)
        yield item["gt_seg_map"], predict_scene(predictor, scene)


def score_model(model, dataset):
    """Return the predicted classes of all labelled pixels, the mIoU and the boundary IoU."""
    classes, confusion, boundaries = [], 0, 0
    for ground_truth, probabilities in iterate_predictions(WindowPredictor(model), dataset):
        predicted = probabilities.argmax(0).numpy()
        classes.append(predicted[ground_truth != 255])
        confusion += compute_confusion_matrix(ground_truth, predicted, model.num_classes)
        boundaries += count_boundary_pixels(ground_truth, predicted, model.num_classes)
    miou = compute_scores(confusion, dataset.metainfo["classes"])["mIoU"]
    return np.concatenate(classes), miou, 100 * np.nanmean(boundaries[0] / boundaries[1])


def print_steps(path, dataset, step_counts):
    for steps in step_counts:
        model = load_model(path, DEVICE, steps).segmentor
        _, miou, biou = score_model(model, dataset)
        rate = measure_cost(model).tiles_per_second
        print(f"{steps} steps: mIoU {miou:.2f}, boundary IoU {biou:.2f}, {rate:.1f} tiles/s")


def print_agreement(path, dataset):
    tuned, untuned = (
        score_model(load_model(path, DEVICE, tuned=is_tuned).segmentor, dataset)
        for is_tuned in (True, False)
    )
    print(f"The tuned path agrees with float32 on {np.mean(tuned[0] == untuned[0]):.3%} of pixels")
    print(f"Their mIoU is {tuned[1]:.2f} and {untuned[1]:.2f}")


def print_errors(path, dataset):
    predictor = WindowPredictor(load_model(path, DEVICE).segmentor)
    columns = {name: [] for name in ("wrong", "border", "scene", *MEASURES)}
    for index, (ground_truth, probabilities) in enumerate(iterate_predictions(predictor, dataset)):
        grid = predictor.build_grid(ground_truth.shape)
        maps = {
            "wrong": probabilities.argmax(0).numpy() != ground_truth,
            "border": compute_border_mask(grid.vertical)[:, None]
            | compute_border_mask(grid.horizontal),
            "scene": np.full(ground_truth.shape, index),
            **{name: measure(probabilities).numpy() for name, measure in MEASURES.items()},
        }
        for name, values in maps.items():
            columns[name].append(values[ground_truth != 255])
    pixels = {name: np.concatenate(parts) for name, parts in columns.items()}
    for name in MEASURES:
        auroc = roc_auc_score(pixels["wrong"], pixels[name])
        print(f"AUROC of {name} for wrong pixels: {auroc:.4f}")
    print_seams(pixels["wrong"], pixels["border"], pixels["scene"])


def print_seams(error_mask, border_mask, scene_indices):
    multi_window_scenes = np.unique(scene_indices[border_mask])
    if len(multi_window_scenes) < 2:
        print("Too few scenes take several windows to measure the seams.")
        return
    interior_mask = ~border_mask & np.isin(scene_indices, multi_window_scenes)
    border_rate, interior_rate = error_mask[border_mask].mean(), error_mask[interior_mask].mean()
    print(f"Wrong within {BORDER_DISTANCE} px of a window border: {border_rate:.2%}")
    print(f"Wrong elsewhere in those {len(multi_window_scenes)} scenes: {interior_rate:.2%}")
    differences = [
        error_mask[border_mask & (scene_indices == index)].mean()
        - error_mask[~border_mask & (scene_indices == index)].mean()
        for index in multi_window_scenes
    ]
    standard_error = np.std(differences, ddof=1) / len(differences) ** 0.5
    print(
        f"The gap by scene: {100 * np.mean(differences):+.2f} "
        f"± {100 * standard_error:.2f} points (standard error)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, nargs="+", default=[], metavar="N")
    arguments = parser.parse_args()
    settings = load_config(arguments.config).test_dataloader.dataset
    dataset = DATASETS.build({**settings, "pipeline": ()})
    tune_allocator()
    print_errors(arguments.model, dataset)
    print_agreement(arguments.model, dataset)
    print_steps(arguments.model, dataset, arguments.steps)


if __name__ == "__main__":
    main()
