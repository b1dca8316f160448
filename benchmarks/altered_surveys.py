"""Scores models on a config's 8-bit test scenes, altered as another survey would differ.

    python benchmarks/altered_surveys.py CONFIG MODEL... [--only NAME...]

The changes share no code with ``SurveyJitter``. Those marked with a star are of a kind that it
never makes. The targets are a mean within 2 mIoU of the unaltered score and a worst case within 5,
for the changes that leave the model some height. The exit status is 1 if a model misses one.
"""

import argparse
import io
import sys

import numpy as np
import torch
from mmseg.registry import DATASETS
from PIL import Image, ImageOps
from scipy import ndimage

from mmseg_diff.engine.configuration import load_config
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.evaluation.scores import compute_confusion_matrix, compute_scores
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.stitching import predict_scene
from mmseg_diff.process import tune_allocator

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MAX_MEAN_LOSS, MAX_WORST_LOSS = 2, 5


def convert_to_pil_image(image):
    return Image.fromarray((np.nan_to_num(image) * 255).round().astype(np.uint8))


def compress_image(image):
    convert_to_pil_image(image).save(buffer := io.BytesIO(), "JPEG", quality=25)
    return np.asarray(Image.open(buffer)) / 255


def stretch_bands(image):
    stretched = ImageOps.autocontrast(convert_to_pil_image(image), cutoff=0.5, preserve_tone=True)
    return np.asarray(stretched) / 255


def add_cloud_shadows(image):
    field = ndimage.gaussian_filter(draw_noise(image.shape[:2]), 40)
    cover = ndimage.gaussian_filter((field > np.percentile(field, 70)).astype(float), 4)
    return image * (1 - cover[..., None] * [0.45, 0.42, 0.34])


def add_vignette(image):
    rows, columns = np.ogrid[-1 : 1 : image.shape[0] * 1j, -1 : 1 : image.shape[1] * 1j]
    return image * (1.1 - 0.25 * (rows**2 + columns**2))[..., None]


def enlarge_pixels(values, factor):
    means = ndimage.uniform_filter(values, factor, axes=(0, 1))
    rows, columns = (
        np.minimum(np.arange(side) // factor * factor + factor // 2, side - 1)
        for side in values.shape[:2]
    )
    return means[rows][:, columns]


def remove_lower_half(height):
    return np.where(np.arange(len(height))[:, None] < len(height) // 2, height, np.nan)


def draw_noise(shape):
    return np.random.default_rng(0).standard_normal(shape)


#: Each takes (H, W, 3) values from 0 to 1.
IMAGE_CHANGES = {
    "darker": lambda image: 0.7 * image**1.25,
    "brighter": lambda image: 1.15 * image**0.85,
    "hazy": lambda image: 0.7 * image + 0.24,
    "warm cast": lambda image: image * [1.1, 1, 0.86],
    "green cast": lambda image: image * [0.95, 1.06, 0.95],
    "cloud shadows": add_cloud_shadows,
    "soft": lambda image: ndimage.gaussian_filter(image, 1.1, axes=(0, 1)),
    "coarse pixels": lambda image: enlarge_pixels(image, 2),
    "noisy": lambda image: image + 0.03 * draw_noise(image.shape),
    "compressed": compress_image,
    "stretched*": stretch_bands,
    "vignette*": add_vignette,
    "motion blur*": lambda image: ndimage.uniform_filter1d(image, 4, axis=1),
}
#: Each takes (H, W) heights.
HEIGHT_CHANGES = {
    "DSM 5 px off": lambda height: ndimage.shift(height, (-4, 3), order=0, mode="nearest"),
    "DSM coarse": lambda height: enlarge_pixels(height, 5),
    "DSM half missing": remove_lower_half,
    "no DSM": lambda height: np.full_like(height, np.nan),
}


def alter_scene(pixels, name):
    pixels = pixels.copy()
    if name in IMAGE_CHANGES:
        pixels[..., :3] = (IMAGE_CHANGES[name](pixels[..., :3] / 255).clip(0, 1) * 255).round()
    elif name in HEIGHT_CHANGES:
        pixels[..., 3] = HEIGHT_CHANGES[name](pixels[..., 3])
    return torch.from_numpy(pixels).permute(2, 0, 1)


def score_survey(predictor, dataset, name):
    model, confusion = predictor.model, 0
    for index in range(len(dataset)):
        item = dataset[index]
        scene = alter_scene(item["img"], name)[: model.bands.channels]
        predicted = predict_scene(predictor, scene, item["magnification"]).argmax(0).numpy()
        confusion += compute_confusion_matrix(item["gt_seg_map"], predicted, model.num_classes)
    return compute_scores(confusion, dataset.metainfo["classes"])["mIoU"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--only", nargs="+", choices=[*IMAGE_CHANGES, *HEIGHT_CHANGES])
    arguments = parser.parse_args()
    settings = load_config(arguments.config).test_dataloader.dataset
    dataset = DATASETS.build({**settings, "pipeline": ()})
    if (dataset.bands.optical, dataset.bands.dtype) != (3, "uint8"):
        parser.error("The scenes must have three 8-bit bands.")
    tune_allocator()
    meets_targets = True
    for path in arguments.models:
        print(path)
        predictor, scores = WindowPredictor(load_model(path, DEVICE).segmentor), {}
        names = [*IMAGE_CHANGES, *(HEIGHT_CHANGES if predictor.model.bands.height else ())]
        for name in ["unaltered", *(arguments.only or names)]:
            scores[name] = score_survey(predictor, dataset, name)
            print(f"  {name:18} {scores[name]:.1f}", flush=True)
        unaltered = scores.pop("unaltered")
        if losses := [unaltered - score for name, score in scores.items() if name != "no DSM"]:
            print(f"  mean loss {np.mean(losses):.1f}, worst loss {max(losses):.1f}")
            meets_targets &= np.mean(losses) <= MAX_MEAN_LOSS and max(losses) <= MAX_WORST_LOSS
    return 0 if meets_targets else 1


if __name__ == "__main__":
    sys.exit(main())
