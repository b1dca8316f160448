"""Choosing LULC-SegNet's number of clusters."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from mmseg.registry import DATASETS, MODELS

from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.engine.hardware import check_gpus
from mmseg_diff.engine.model_file import read_record
from mmseg_diff.engine.weights import load_exact_weights
from mmseg_diff.errors import FileError
from mmseg_diff.files import PathLike, check_outputs
from mmseg_diff.geo.writers import pictures
from mmseg_diff.models.layers.acm import cluster_features
from mmseg_diff.models.layers.kmeans import choose_cluster_count, compute_gap_statistic
from mmseg_diff.models.record_merge import merge_record
from mmseg_diff.report.plots import create_axes, render_figure

_FEATURE_LEVEL = 2  # Stride 4, where the features join the CNN's.
_MAX_POINT_COUNT = 1024


def choose_k(
    config: PathLike,
    checkpoint: PathLike,
    out: PathLike,
    largest: int = 9,
    crops: int = 8,
    cfg_options: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> int:
    """Select K by the mean gap statistic of the DDPM features of ``crops`` crops (eq. 13).

    Writes the curve to ``gap.png`` and the cluster maps to ``clusters.png`` in ``out``.

    Args:
        config, checkpoint: The config and the checkpoint of stage 1.
        largest: The largest K to evaluate.
        overwrite: Replace pictures in ``out`` that it did not write.
    """
    cfg = load_config(config, cfg_options)
    if cfg.model.type != "DDPMPretrainer":
        raise FileError(config, "is not a stage 1 config. Pass the one that ends in _ddpm.py.")
    check_gpus()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    checkpoint_contents = read_checkpoint(path := Path(checkpoint))
    if (record := read_record(checkpoint_contents, path)) and record["model"][
        "type"
    ] == cfg.model.type:
        cfg.model = merge_record(cfg.model, record["model"], path)
    model = MODELS.build(cfg.model).to(device).eval()
    load_exact_weights(model, checkpoint_contents, path, {})
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    curve_path, maps_path = Path(out, "gap.png"), Path(out, "clusters.png")
    input_paths = [checkpoint, *dataset.list_input_files()]
    check_outputs([curve_path, maps_path], input_paths, overwrite, pictures.is_own_picture)
    curves, rows = [], []
    for crop_index in range(crops):
        pixels = dataset[crop_index]["inputs"][None].to(device)
        features = model.ddpm.features(model.data_preprocessor.normalise(pixels))[_FEATURE_LEVEL]
        points = features[0].flatten(1).T
        permutation = torch.randperm(
            len(points), generator=torch.Generator().manual_seed(crop_index)
        )
        curves.append(
            torch.stack(compute_gap_statistic(points[permutation[:_MAX_POINT_COUNT]], largest))
        )
        rows.append(_draw_cluster_maps(pixels[0].cpu().numpy(), features, largest))
    gaps, standard_errors = torch.stack(curves).mean(0)
    best_count = choose_cluster_count(gaps, standard_errors)

    axes = create_axes(5, 3.2, xlabel="clusters K", ylabel="gap", xticks=range(1, largest + 1))
    axes.errorbar(
        range(1, largest + 1), gaps.numpy(), standard_errors.numpy(), marker="o", capsize=3
    )
    axes.axvline(best_count, color="grey", linestyle=":")
    pictures.save_picture(render_figure(axes), curve_path)
    pictures.save_picture(np.vstack(rows), maps_path)
    return best_count


def _draw_cluster_maps(pixels: np.ndarray, features: torch.Tensor, largest: int) -> np.ndarray:
    panels = [pictures.add_caption(pictures.render_image(pixels), "image")]
    for cluster_count in range(2, largest + 1):
        cluster_indices = (
            cluster_features(features, cluster_count)[1].view(features.shape[2:]).cpu().numpy()
        )
        cluster_indices = cluster_indices.repeat(1 << _FEATURE_LEVEL, 0).repeat(
            1 << _FEATURE_LEVEL, 1
        )
        colours = colormaps["tab10"](
            cluster_indices[: pixels.shape[1], : pixels.shape[2]] % 10, bytes=True
        )
        panels.append(pictures.add_caption(colours[..., :3], f"K = {cluster_count}"))
    return pictures.join_horizontally(panels, 4)
