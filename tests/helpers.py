"""Tiny files in the layouts that users and benchmarks have, and tiny versions of the models."""

import json
import os
import runpy
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import rasterio
from rasterio.transform import from_origin

REPO = Path(__file__).parents[1]
GRID = dict(crs="EPSG:32632", transform=from_origin(500_000, 5_400_000, 0.5, 0.5))
RGB = dict(mean=[110] * 3, std=[55] * 3)
ISPRS_COLOURS = np.array(
    [(255, 255, 255), (0, 0, 255), (0, 255, 255), (0, 255, 0), (255, 255, 0), (255, 0, 0)], np.uint8
)

SMALL_FAST = """
model["backbone"] = dict(pretrained=False, depths=(1, 1, 1, 1), dims=(16, 16, 32, 32))
model["neck"] = dict(out_channels=16)
train_dataloader["dataset"] = dict(data, window_size=64)
optim_wrapper = dict(optimizer=dict(lr=1e-2))
"""
SMALL_WNET = {
    "model.backbone.channels": 8,
    "model.decode_head.num_steps": 2,
    "model.decode_head.denoiser.heads": 1,
    "model.decode_head.denoiser.head_channels": 8,
}
SMALL_DDPM = {"widths": (8, 8, 16, 16), "layers": 1}


class TrainingArtifacts(NamedTuple):
    data: Path
    config: Path
    model: Path


def write_raster(path, values, georeferenced=True, colormap=None, mask=None, **profile):
    """Write (H, W) or (bands, H, W) values, in the format of the path's suffix."""
    values = np.asarray(values)
    values = values[None] if values.ndim == 2 else values
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = values.shape
    profile = {**(GRID if georeferenced else {}), **profile}
    profile.update(count=count, height=height, width=width, dtype=values.dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path, "w", **profile) as file:
            file.write(values)
            if colormap:
                file.write_colormap(1, colormap)
            if mask is not None:
                file.write_mask(mask)
    return path


def read_raster(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path) as file:
            return file.read()


def make_noise_image(shape=(48, 64), bands=3, seed=0):
    return np.random.default_rng(seed).integers(1, 255, (bands, *shape), dtype=np.uint8)


def make_label(shape=(48, 64), classes=3, seed=0):
    """Return a label of 8 px squares."""
    cells = np.random.default_rng(seed).integers(classes, size=[-(-n // 8) for n in shape])
    return cells.repeat(8, 0).repeat(8, 1)[: shape[0], : shape[1]].astype(np.uint8)


def colourise_label(label, palette):
    return np.array(palette, np.uint8)[label].transpose(2, 0, 1)


def write_data_directory(root, write_label=write_raster, splits=None, classes=3):
    """Write a data directory, using ``write_label``, and return the labels by scene name."""
    labels = {}
    for split, count in (splits or {"train": 2, "val": 1}).items():
        for _ in range(count):
            name, seed = f"scene {len(labels)}", len(labels)
            labels[name] = make_label(classes=classes, seed=seed)
            write_raster(root / split / "images" / f"{name}.tif", make_noise_image(seed=seed))
            (root / split / "labels").mkdir(exist_ok=True)
            write_label(root / split / "labels" / f"{name}.tif", labels[name])
    return labels


def erode_label(label):
    colours = colourise_label(label, ISPRS_COLOURS)
    colours[:, ::8] = 0
    return colours


def write_vaihingen(root, shape=(64, 80)):
    root = root / "ISPRS_semantic_labeling_Vaihingen"
    for area in (1, 3, 5, 7, 11, 13, 15, 17, 21, 23, 26, 28, 30, 32, 34, 37):
        name, label = f"top_mosaic_09cm_area{area}", make_label(shape, 6, area)
        write_raster(root / "top" / f"{name}.tif", colourise_label(label, ISPRS_COLOURS) // 2 + 20)
        dsm = (250 + 8 * (label == 1)).astype(np.float32)
        write_raster(root / "dsm" / f"dsm_09cm_matching_area{area}.tif", dsm, False)
        write_raster(
            root / "gts_for_participants" / f"{name}.tif",
            colourise_label(label, ISPRS_COLOURS),
            False,
        )
        write_raster(
            root / "gts_eroded_for_participants" / f"{name}_noBoundary.tif",
            erode_label(label),
            False,
        )
    orphan = root / "gts_eroded_for_participants/top_mosaic_09cm_area9_noBoundary.tif"
    write_raster(orphan, erode_label(make_label(shape, 6)), False)


def format_options(options):
    return ["--cfg-options", *(f"{key}={value}" for key, value in options.items())] * bool(options)


def write_small_town(root):
    """Write a small town, and return the config of a small PKDiff-Fast for it."""
    from mmseg_diff import apis
    from mmseg_diff.datasets.town import write_town

    write_town(root / "data", size=160, train=3, val=3)
    config = apis.init(root / "data", root / "town.py", iters=60, batch_size=4)
    config.write_text(config.read_text() + SMALL_FAST)
    return config


def start_command(*command, cwd=None, **variables):
    """Start a script with this environment's Python first on the path, and a free port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "PYTHON": sys.executable, "PORT": port, **variables}
    if Path(command[0]).name.startswith("dist_"):
        import torch

        rank_count = next(part for part in command if isinstance(part, int))
        if rank_count > torch.cuda.device_count():  # NCCL needs a GPU for each rank.
            variables.setdefault("CUDA_VISIBLE_DEVICES", "")
    environment = os.environ | {key: str(value) for key, value in variables.items()}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    command = [str(part) for part in command]
    return subprocess.Popen(command, cwd=cwd, env=environment, start_new_session=True, **pipes)


def run_command(*command, **options):
    with start_command(*command, **options) as process:
        output = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def run_checked_command(*command, **options):
    result = run_command(*command, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def get_mmseg_tool_path(name):
    import mmseg

    return Path(mmseg.__file__).parent / ".mim/tools" / name


def run_mmseg_tool(name, *arguments):
    """Run one of mmseg's scripts in this process. It sets LOCAL_RANK, which must not persist."""
    command = [str(part) for part in (get_mmseg_tool_path(name), *arguments)]
    with patch.object(sys, "argv", command), patch.dict(os.environ):
        runpy.run_path(command[0], run_name="__main__")


def read_weights(path):
    from mmseg_diff.checkpoints import read_checkpoint

    return dict(read_checkpoint(path)["state_dict"])


def read_confusion(directory):
    return np.array(json.loads((directory / "metrics.json").read_text())["confusion"])


def assert_same_weights(actual, expected, device):
    """Exact on a CPU. CUDA's backward kernels add in a varying order, which training amplifies."""
    import torch

    if device == "cpu":
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
        return
    assert actual.keys() == expected.keys()
    first, second = (
        torch.cat([weights[key].flatten().float() for key in expected])
        for weights in (actual, expected)
    )
    assert (first - second).norm() < 0.05 * second.norm()


def assert_same_confusion(actual, expected, device):
    """Exact on a CPU. On a GPU, bf16 rounding depends on the kernel, and moves a few pixels."""
    assert actual.sum() == expected.sum()
    assert np.abs(actual - expected).sum() <= (0 if device == "cpu" else 0.005 * expected.sum())
