"""Matching a checkpoint's classes with a data set's by name."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.runner import Runner
from mmseg.registry import MODELS
from torch import Tensor

from mmseg_diff.compat import is_train_loop_built
from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.engine.distributed import unwrap_model
from mmseg_diff.geo.legend import fold_name
from mmseg_diff.geo.scene import ReaderPool
from mmseg_diff.models.record import serialise_config


def match_classes(runner: Runner, checkpoint: dict[str, Any]) -> None:
    """Before weights are loaded, align them with a data set that orders its classes differently.

    Fine-tuning permutes the weights, so the new model has the config's order. Testing decodes the
    labels into the model's order, so its scores do not depend on the config's.
    """
    is_training = is_train_loop_built(runner)
    dataset = (runner.train_dataloader if is_training else runner.test_dataloader).dataset
    stored_names = checkpoint.get("meta", {}).get("dataset_meta", {}).get("classes") or ()
    names = getattr(dataset, "metainfo", {}).get("classes") or ()
    if len(stored_names) != len(names):
        if is_training and stored_names and names:
            initial_weights = unwrap_model(runner.model).state_dict()
            _keep_shared_classes(checkpoint["state_dict"], initial_weights, stored_names, names)
        return
    order = compute_class_order(stored_names, names)
    if order == sorted(order):
        return
    if is_training or not isinstance(dataset, SceneDataset):
        _permute_weights(checkpoint["state_dict"], runner.cfg.model, order)
        return
    assert dataset.legend is not None
    dataset.legend = dataset.legend.reorder([names[order.index(i)] for i in range(len(order))])
    dataset.readers = ReaderPool(dataset.inputs)
    runner.test_evaluator.dataset_meta = runner.visualizer.dataset_meta = dataset.metainfo


def compute_class_order(stored_names: Sequence[str], names: Sequence[str]) -> list[int]:
    """Return the stored index for each of ``names``. Unmatched names take the rest in order."""
    indices = {fold_name(name): index for index, name in enumerate(stored_names)}
    matches = [indices.pop(fold_name(name), None) for name in names]
    unmatched = (index for index in range(len(names)) if index not in matches)
    return [next(unmatched) if index is None else index for index in matches]


def _keep_shared_classes(
    weights: dict[str, Tensor],
    initial_weights: dict[str, Tensor],
    stored_names: Sequence[str],
    names: Sequence[str],
) -> None:
    """Resize ``weights`` to another class count. Classes that are new get ``initial_weights``."""
    stored_indices = {fold_name(name): index for index, name in enumerate(stored_names)}
    sources = torch.tensor([stored_indices.get(fold_name(name), -1) for name in names])
    for key in weights.keys() & initial_weights.keys():
        stored, initial = weights[key], initial_weights[key].cpu()
        is_shared = torch.ones_like(initial, dtype=torch.bool)
        for axis, (old, new) in enumerate(zip(stored.shape, initial.shape, strict=False)):
            if old * len(names) == new * len(stored_names) and old % len(stored_names) == 0:
                indices = torch.arange(old).view(-1, len(stored_names))[:, sources].flatten()
                stored = stored.index_select(axis, indices)
                is_shared.movedim(axis, 0)[sources.repeat(new // len(names)) < 0] = False
        if stored.shape == initial.shape:
            weights[key] = torch.where(is_shared, stored, initial)


def _permute_weights(weights: dict[str, Tensor], model_config: Any, order: list[int]) -> None:
    """Permute each axis that is made of whole runs of classes.

    Such an axis has a length proportional to the class count, which a second model reveals.
    """
    class_count = len(order)
    probe_count = class_count - 1 if class_count > 2 else 3
    config = serialise_config(model_config.get("module", model_config))
    config["decode_head"]["num_classes"] = probe_count
    for name, probe in MODELS.build(config).state_dict().items():
        for axis, length in enumerate(weights[name].shape if name in weights else ()):
            if length * probe_count == probe.shape[axis] * class_count:
                indices = torch.arange(length).view(-1, class_count)[:, order].flatten()
                weights[name] = weights[name].index_select(axis, indices)
