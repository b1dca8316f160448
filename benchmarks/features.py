"""The duration of jobs with and without resampling, priors, corrections and teachers."""

import json
import shutil
from statistics import median

import numpy as np
import rasterio
from interfaces import TEST_IMAGES, list_images, time_command
from measurements import time_call
from rasterio.transform import Affine

from mmseg_diff import apis
from mmseg_diff.process import tune_allocator

CLICK_COUNT = 20


def list_click_points(root):
    with rasterio.open(list_images(root)[0]) as image:
        pixels = np.random.default_rng(0).random((CLICK_COUNT, 2)) * image.shape[::-1]
        return [image.transform * tuple(pixel) for pixel in pixels]


def write_marks(root):
    points = [{"type": "Point", "coordinates": point} for point in list_click_points(root)]
    features = [{"type": "Feature", "geometry": p, "properties": {"class": 1}} for p in points]
    crs = {"type": "name", "properties": {"name": "EPSG:32632"}}
    path = root / "marks.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))
    return path


def write_rescaled_scene(root, factor):
    """Return a copy of the scene whose pixels are ``factor`` times as wide."""
    directory = shutil.copytree(root / "data/test", root / f"rescaled-{factor}")
    for path in directory.glob("*/0.tif"):
        with rasterio.open(path, "r+") as file:
            file.transform *= Affine.scale(factor)
    return directory.relative_to(root) / "images"


def prepare_jobs(root):
    """Return the images, relative to ``root``, and the options of ``predict`` for each feature."""
    images = TEST_IMAGES
    return {
        "plain": (images, {}),
        "2 x finer": (write_rescaled_scene(root, 0.5), {}),
        "1.5 x coarser": (write_rescaled_scene(root, 1.5), {}),
        "prior": (images, {"prior": root / "data/test/labels/0.tif"}),
        f"{CLICK_COUNT} corrections": (images, {"corrections": write_marks(root)}),
    }


def time_click(root):
    tune_allocator()
    with apis.MapSession(root / "model.pth", list_images(root)[0]) as session:
        return median(
            time_call(lambda point=point: session.correct(point, 1))
            for point in list_click_points(root)
        )


def time_training(root, has_teacher):
    """Time 100 iterations, with the test scene as unlabelled data if there is a teacher."""
    directory, teacher_options = root / f"training-{has_teacher}", []
    if has_teacher:
        for name in ("images", "dsm"):
            shutil.copytree(root / "data/test" / name, root / "data/unlabelled" / name)
        teacher_options = ["--teacher", root / "model.pth"]
    config_path, command = directory / "config.py", ("-m", "mmseg_diff")
    budget = "--iters=100", "--batch-size=4"
    time_command(*command, "init", root / "data", "--out", config_path, *budget, *teacher_options)
    settings = "--cfg-options", "model.backbone.pretrained=False"
    return time_command(*command, "train", config_path, "--work-dir", directory / "run", *settings)
