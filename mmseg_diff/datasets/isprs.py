"""The ISPRS Vaihingen and Potsdam benchmarks, read directly from their unpacked downloads."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

from mmseg.registry import DATASETS

from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.datasets.download import Download, have_equal_pixels
from mmseg_diff.datasets.label_content import has_exact_colours, is_label_raster
from mmseg_diff.errors import ConfigError
from mmseg_diff.geo.scene_files import Scene

#: Directory patterns that rank a file's copies, and its name with ``{}`` for the tile id.
type Source = tuple[Sequence[str], str]

_logger = logging.getLogger(__name__)


class ISPRSDataset(SceneDataset):
    """A named split of numbered tiles.

    Args:
        protocol: ``pkdiff`` for the paper's split, or ``official`` for the contest's.
        labels: ``full`` or ``eroded``. The default is full for training and eroded for testing.
        tiles: Tile ids to use in place of the split's.
    """

    LEGEND = {
        "classes": ("impervious", "building", "low vegetation", "tree", "car", "clutter"),
        "palette": (
            (255,) * 3,
            (0, 0, 255),
            (0, 255, 255),
            (0, 255, 0),
            (255, 255, 0),
            (255, 0, 0),
        ),
        "ignore": ((0, 0, 0),),
    }
    EXCLUDED = ("clutter",)
    #: The paper's training and test tiles, and the contest's test tiles.
    TILES: tuple[str, str, str]

    def __init__(
        self,
        split: str = "train",
        protocol: str = "pkdiff",
        labels: str | None = None,
        tiles: Sequence[str | int] | None = None,
        **options: Any,
    ) -> None:
        train, test, official_test = (ids.split() for ids in self.TILES)
        splits = {
            ("pkdiff", "train"): train,
            ("pkdiff", "test"): test,
            ("official", "train"): train + test,
            ("official", "test"): official_test,
        }
        self.labels = labels or ("full" if split == "train" else "eroded")
        for key, value, choices in (
            ("protocol", protocol, ("pkdiff", "official")),
            ("split", split, ("train", "test")),
            ("labels", self.labels, ("full", "eroded")),
        ):
            if value not in choices:
                raise ConfigError(key, f"is {value!r}. ISPRS data takes one of {choices}.")
        self.protocol = "custom" if tiles else protocol
        self.tiles = [str(tile) for tile in tiles or splits[protocol, split]]
        super().__init__(split=split, **options)

    def get_sources(self) -> dict[str, Source]:
        """Return the source of each kind of file: ``image``, ``dsm``, ``full`` and ``eroded``."""
        raise NotImplementedError

    def filter_copies(self, download: Download, kind: str, paths: list[Path]) -> list[Path]:
        """Return those of one tile's ``paths`` whose content is valid for ``kind``."""
        return paths

    def get_protocol(self) -> dict[str, Any]:
        split = f"{self.protocol} {self.split}"
        return {**super().get_protocol(), "split": split, "labels": self.labels}

    def list_scenes(self) -> list[Scene]:
        kinds = ["image", self.labels, *(["dsm"] if self.bands.height else [])]
        download, sources = Download(self.data_root), self.get_sources()
        files = {kind: self._find_tiles(download, kind) for kind in kinds}
        problems = [
            f"lacks the {_KIND_DESCRIPTIONS[kind]} of {', '.join(missing)}, such as "
            f"{sources[kind][1].format(missing[0])}. Unpack them into any directory under it"
            f"{_ALTERNATIVE_REMEDIES.get(kind, '')}."
            for kind in kinds
            if (missing := [tile for tile in self.tiles if tile not in files[kind]])
        ]
        if problems:
            raise download.build_missing_error("\nIt also ".join(problems))
        images, labels, dsms = files["image"], files[self.labels], files.get("dsm", {})
        return [
            Scene(images[tile].stem, images[tile], dsms.get(tile), labels[tile], same_grid=True)
            for tile in self.tiles
        ]

    def _find_tiles(self, download: Download, kind: str) -> dict[str, Path]:
        directories, name = self.get_sources()[kind]
        pattern = name.replace(".tif", ".tiff?").replace(".", r"\.").format(r"(\d+(?:_\d+)?)")
        return {
            tile: download.select_file(copies, directories)
            for tile, paths in download.find_files(pattern).items()
            if tile in self.tiles and (copies := self.filter_copies(download, kind, paths))
        }


_DEFECTIVE_POTSDAM_LABELS = ("top_potsdam_4_12_label", "top_potsdam_6_7_label")
_KIND_DESCRIPTIONS = {"image": "images", "dsm": "DSMs", "full": "labels", "eroded": "eroded labels"}
_ALTERNATIVE_REMEDIES = {
    "eroded": ", or set labels='full' on the val and test data, for scores several points lower"
}


@DATASETS.register_module()
class VaihingenSceneDataset(ISPRSDataset):
    """Near-infrared, red and green at 9 cm, with an absolute DSM."""

    TILES = (
        "1 3 7 11 13 17 23 26 28 32 34 37",
        "5 15 21 30",
        "2 4 6 8 10 12 14 16 20 22 24 27 29 31 33 35 38",
    )

    @override
    def get_sources(self) -> dict[str, Source]:
        top = "top_mosaic_09cm_area{}"
        return {
            "image": (["top"], f"{top}.tif"),
            "dsm": (["dsm"], "dsm_09cm_matching_area{}.tif"),
            "full": (["gts_for_participants", "*_ground_truth_COMPLETE"], f"{top}.tif"),
            "eroded": (
                ["gts_eroded_for_participants", "*_eroded_for_participants", "*_eroded_COMPLETE"],
                f"{top}_noBoundary.tif",
            ),
        }

    @override
    def filter_copies(self, download: Download, kind: str, paths: list[Path]) -> list[Path]:
        """An image and its full label have the same name, and the label archives are flat."""
        if kind not in ("image", "full"):
            return paths
        assert self.legend is not None
        images = [path for path in paths if path.parent.name.lower() == "top"]
        other_paths = [path for path in paths if path not in images]
        if kind == "full":
            if labels := download.filter_by_directory(other_paths, self.get_sources()[kind][0]):
                return labels
            # Eroded labels that lost their suffix must not be scored as full labels.
            return [
                path
                for path in other_paths
                if not re.search("eroded|no_?boundary", path.parent.name, re.IGNORECASE)
                and is_label_raster(path, self.legend)
            ]
        for image in images:
            if is_label_raster(image, self.legend) and (
                not other_paths or any(have_equal_pixels(image, other) for other in other_paths)
            ):
                raise download.build_missing_error(
                    "has label colours, so a label of the same name has overwritten the "
                    "image. Unpack the images again, and the labels into another directory.",
                    image,
                )
        return images or [path for path in other_paths if not is_label_raster(path, self.legend)]


@DATASETS.register_module()
class PotsdamSceneDataset(ISPRSDataset):
    """6000 px tiles at 5 cm. ``bands.height`` selects the DSM or the nDSM, which is in decimetres.

    Args:
        imagery: ``RGB``, ``IRRG`` or ``RGBIR``.
    """

    TILES = (
        "2_10 2_12 3_11 3_12 4_11 4_12 5_10 5_12 6_7 6_8 6_9 6_10 6_12 7_7 7_8 7_9 7_10 7_11",
        "2_11 3_10 4_10 5_11 6_11 7_12",
        "2_13 2_14 3_13 3_14 4_13 4_14 4_15 5_13 5_14 5_15 6_13 6_14 6_15 7_13",
    )

    def __init__(self, imagery: str = "RGB", **options: Any) -> None:
        self.imagery = imagery
        super().__init__(**options)

    @override
    def get_sources(self) -> dict[str, Source]:
        top, dsm = "top_potsdam_{}", "dsm_potsdam_{}"
        absolute = (["1_DSM", "1_DSM*"], f"{dsm}.tif")
        normalised = (["1_DSM_normali[sz]ation"], f"{dsm}_normalized_lastools.jpg")
        # The participants' labels come first: two of the complete set have wrong colours.
        return {
            "image": ([f"*Ortho_{self.imagery}"], f"{top}_{self.imagery}.tif"),
            "dsm": absolute if self.bands.height == "absolute" else normalised,
            "full": (
                ["5_Labels_for_participants", "*participants*", "5_Labels_all"],
                f"{top}_label.tif",
            ),
            "eroded": (
                ["5_Labels_for_participants_no_Boundary", "*participants*", "5_Labels_all*"],
                f"{top}_label_noBoundary.tif",
            ),
        }

    @override
    def filter_copies(self, download: Download, kind: str, paths: list[Path]) -> list[Path]:
        """Identify the participants' copy of a defective label, where no directory name does."""
        is_defective = kind == "full" and paths[0].stem.lower() in _DEFECTIVE_POTSDAM_LABELS
        if (
            not is_defective
            or len(paths) == 1
            or download.filter_by_directory(paths, ["*participants*"])
        ):
            return paths
        assert self.legend is not None
        exact_paths = [path for path in paths if has_exact_colours(path, self.legend)]
        if 0 < len(exact_paths) < len(paths):
            _logger.warning(
                "Using %s, since another copy has colours outside the legend.", exact_paths[0]
            )
        return exact_paths or paths
