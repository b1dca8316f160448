"""Synthetic data directories, and untrained models for them."""

import shutil
from pathlib import Path

import numpy as np
import rasterio
import torch
from mmseg.registry import MODELS
from rasterio.transform import from_origin

from mmseg_diff import apis
from mmseg_diff.engine import model_file
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.geo.raster.windows import iterate_blocks


def write_split(directory, shape, bands=3, classes=6, dsm=True, copies=1, labels=True, **layout):
    """Write an image, an absolute DSM and colour labels, by default tiled and uncompressed."""
    rng = np.random.default_rng(0)
    class_indices = rng.integers(classes, size=(64, 512)).repeat(8, 0).repeat(8, 1)
    spectra = rng.integers(20, 190, size=(bands, classes), dtype=np.uint8)[:, class_indices]
    image = spectra + rng.integers(60, size=spectra.shape, dtype=np.uint8)
    layers = {"images": image if bands == 3 else image * np.uint16(40)}
    if dsm:
        layers["dsm"] = np.float32(
            250 + 8 * (class_indices == 1) + rng.normal(0, 0.1, class_indices.shape)
        )[None]
    if labels:
        layers["labels"] = rng.integers(256, size=(3, classes), dtype=np.uint8)[:, class_indices]
    profile = dict(crs="EPSG:32632", transform=from_origin(500_000, 5_400_000, 0.1, 0.1))
    profile |= dict(height=shape[0], width=shape[1], tiled=min(shape) > 256) | layout
    for name, values in layers.items():
        first_path = directory / name / "0.tif"
        first_path.parent.mkdir(parents=True)
        with rasterio.open(
            first_path, "w", count=len(values), dtype=values.dtype, **profile
        ) as file:
            for window in iterate_blocks(shape):
                file.write(values[:, : window.height, : window.width], window=window)
        for index in range(1, copies):
            shutil.copy(first_path, first_path.with_stem(str(index)))


def write_project(root, shape, **options):
    """Write ``config.py``, a PKDiff-Fast ``model.pth``, and the scenes to time in ``data/test``."""
    root, training_options = (
        Path(root),
        {key: options[key] for key in options.keys() - {"copies", "labels"}},
    )
    for split in ("train", "val"):
        write_split(root / "data" / split, (512, 512), **training_options)
    cfg = load_config(apis.init(root / "data", root / "config.py"))
    write_split(root / "data/test", shape, **options)
    checkpoint = {
        "state_dict": MODELS.build(cfg.model).state_dict(),
        "meta": {"dataset_meta": {key: cfg.legend[key] for key in ("classes", "palette")}},
        model_file.RECORD_KEY: model_file.build_record(cfg.model, cfg.legend, None),
    }
    torch.save(checkpoint, root / "model.pth")
