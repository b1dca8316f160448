"""Vaihingen Buildings: find the building at the centre of each image."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import override

from mmseg.registry import DATASETS

from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.datasets.download import Download
from mmseg_diff.datasets.label_content import read_mask_maximum
from mmseg_diff.errors import ConfigError, FileError, InputError
from mmseg_diff.geo.raster.io import RASTER_SUFFIXES
from mmseg_diff.geo.scene_files import Scene

_SPLITS = {"train": range(1, 101), "test": range(101, 169)}


@DATASETS.register_module()
class VaihingenBuildingsDataset(SceneDataset):
    """``building_001`` and ``building_mask_001`` files at any depth. Masks are 0/255 or 0/1."""

    RESIZES_SCENES = True  # A crop would move the centre.
    LEGEND = {
        "classes": ("background", "building"),
        "palette": ((0, 0, 0), (255, 255, 255)),
        "values": (0, 255),
    }

    @override
    def list_scenes(self) -> list[Scene]:
        if self.split not in _SPLITS:
            raise ConfigError("split", f"is {self.split!r}. Use 'train' or 'test'.")
        download = Download(self.data_root)
        suffixes = "|".join(suffix.removeprefix(".") for suffix in RASTER_SUFFIXES)
        files = {
            f"{prefix}_{int(number):03}": copies
            for prefix in ("building", "building_mask")
            for number, copies in download.find_files(rf"{prefix}_(\d+)\.(?:{suffixes})").items()
        }
        pairs = [
            (f"building_{number:03}", f"building_mask_{number:03}")
            for number in _SPLITS[self.split]
        ]
        if missing := [name for pair in pairs for name in pair if name not in files]:
            raise download.build_missing_error(
                f"lacks {len(missing)} files, such as {missing[0]}.png or .tif. "
                "Unpack the whole download there."
            )
        masks = {name: download.select_file(files[mask]) for name, mask in pairs}
        if self.legend and self.legend.values == (0, 255) and _are_zero_one([*masks.values()]):
            self.legend = replace(self.legend, values=(0, 1))
        return [
            Scene(name, download.select_file(files[name]), label=mask, same_grid=True)
            for name, mask in masks.items()
        ]


def _are_zero_one(masks: list[Path]) -> bool:
    """Whether the masks mark a building with 1. Mixed masks are refused: 255 would be ignored."""
    mask_by_maximum: dict[int, Path] = {}
    for mask in masks:
        with suppress(InputError):  # The audit lists every unreadable file.
            mask_by_maximum.setdefault(read_mask_maximum(mask), mask)
    if {1, 255} <= mask_by_maximum.keys():
        raise FileError(
            mask_by_maximum[1],
            f"marks the building with 1, and {mask_by_maximum[255]} with "
            "255. Use the masks of one download only.",
        )
    return 1 in mask_by_maximum
