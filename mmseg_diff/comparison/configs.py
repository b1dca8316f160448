"""The configs in a comparison, and the check that they share one protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmseg_diff.datasets.base import SceneDataset, build_unchecked_dataset
from mmseg_diff.errors import ConfigError, FileError, InputError
from mmseg_diff.models.pretrained import list_weight_sources


@dataclass
class ComparedConfig:
    """A config, and the work directories of its finished runs, one per seed.

    Each directory holds ``model.pth``, ``metrics.json`` and ``predictions``.
    """

    name: str
    cfg: Config
    runs: list[Path] = field(default_factory=list)

    @cached_property
    def train_data(self) -> SceneDataset:
        return build_unchecked_dataset(self.cfg.train_dataloader.dataset)

    @cached_property
    def test_data(self) -> SceneDataset:
        return build_unchecked_dataset(self.cfg.test_dataloader.dataset)

    @property
    def pretrained(self) -> bool:
        return bool(self.cfg.get("load_from") or list_weight_sources(self.cfg.model))

    @property
    def budget(self) -> str:
        loader = self.cfg.train_dataloader
        return (
            f"{self.cfg.train_cfg.max_iters} x {loader.batch_size} x {loader.dataset.window_size}"
        )

    def get_protocol(self) -> dict[str, Any]:
        """Return the settings that must be equal for two configs' scores to be comparable."""
        test_data, legend = self.test_data, self.test_data.legend
        assert legend is not None
        return {
            "training scenes": [
                (scene.image.resolve(), scene.region) for scene in self.train_data.scenes
            ],
            "test scenes": [(scene.image.resolve(), scene.region) for scene in test_data.scenes],
            "test labels": [scene.label and scene.label.resolve() for scene in test_data.scenes],
            "classes": (legend.classes, test_data.EXCLUDED),
            "label codes": (legend.value_index, legend.values or legend.colour_index),
            "label encoding": (legend.aliases, legend.threshold, legend.one_hot_start),
            "masked class": legend.masked_class,
            "polygon rules": (legend.attribute, legend.background),
        }


def require_same_protocol(compared_configs: Sequence[ComparedConfig]) -> None:
    first = compared_configs[0]
    if not first.test_data.has_labels:
        raise ConfigError(
            "test_dataloader.dataset", f"of {first.name} has no labels. Choose a labelled split."
        )
    expected = first.get_protocol()
    for other in compared_configs[1:]:
        if differences := [
            key for key, value in other.get_protocol().items() if value != expected[key]
        ]:
            raise InputError(
                f"{first.name} and {other.name} differ in their {' and '.join(differences)}, so "
                "their scores cannot be ranked. Give all configs the same data and protocol."
            )


def get_distinct_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest distinct suffixes of ``paths``, without shared final components."""
    parts = [path.resolve().with_suffix("").parts for path in paths]
    if repeated := [path for path, part in zip(paths, parts, strict=True) if parts.count(part) > 1]:
        raise FileError(repeated[0], "is listed twice. List it once, and use --seeds for repeats.")
    while len(parts) > 1 and len({part[-1] for part in parts}) == 1:
        parts = [part[:-1] for part in parts]
    depth = 1
    while len({part[-depth:] for part in parts}) < len(parts):
        depth += 1
    return ["/".join(part[-depth:]) for part in parts]
