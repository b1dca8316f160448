"""UAVid's 4K street frames."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, override

from mmseg.registry import DATASETS

from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.datasets.download import Download
from mmseg_diff.geo.scene_files import Scene

_CLASS_COLOURS = {
    "clutter": (0, 0, 0),
    "building": (128, 0, 0),
    "road": (128, 64, 128),
    "static car": (192, 0, 192),
    "tree": (0, 128, 0),
    "low vegetation": (128, 128, 0),
    "human": (64, 64, 0),
    "moving car": (64, 0, 128),
}
# The official splits, for sequences that are in no split directory.
_SEQUENCE_SPLITS = {
    f"seq{number}": split
    for split, numbers in {
        "train": (*range(1, 16), *range(31, 36)),
        "val": (*range(16, 21), 36, 37),
        "test": (*range(21, 31), *range(38, 43)),
    }.items()
    for number in numbers
}


@DATASETS.register_module()
class UAVidDataset(SceneDataset):
    """``seqN/{Images,Labels}/*.png`` at any depth. The test split has no labels.

    Frames are named by their label's path, which is unique and is what a submission expects.
    """

    LEGEND = {"classes": tuple(_CLASS_COLOURS), "palette": tuple(_CLASS_COLOURS.values())}

    @override
    def list_scenes(self) -> list[Scene]:
        download = Download(self.data_root)
        images, labels = (self._find_frames(download, kind) for kind in ("images", "labels"))
        if not images:
            raise download.build_missing_error(
                f"has no uavid_{self.split}/seqN/Images/*.png at any depth. "
                "Unpack the UAVid download there."
            )
        if self.has_labels and (missing := [images[key][0] for key in images if key not in labels]):
            raise download.build_missing_error(
                f"lacks the seqN/Labels/*.png of {len(missing)} frames. "
                "Unpack the whole UAVid download there. The frames are:"
                + "".join(f"\n- {path}" for path in missing)
            )
        scenes = []
        for key in sorted(images):
            image = self._select_frame(download, images[key])
            label = self._select_frame(download, labels[key]) if self.has_labels else None
            name = f"{key[0]}/Labels/{image.stem}"
            scenes.append(Scene(name, image, label=label, same_grid=True))
        return scenes

    def _find_frames(self, download: Download, kind: str) -> dict[tuple[str, str], list[Path]]:
        """Group the split's files in directories named ``kind``, by sequence and frame name."""
        explicit_frames: dict[tuple[str, str], list[Path]] = defaultdict(list)
        inferred_frames: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for path in download.files:
            match download.get_directory_names(path):
                case [directory, sequence, *ancestors] if (
                    directory == kind
                    and sequence.startswith("seq")
                    and path.suffix.lower() == ".png"
                ):
                    key = sequence, path.stem.lower()
                    if ancestors[:1] == [f"uavid_{self.split}".lower()]:
                        explicit_frames[key].append(path)
                    elif _infer_split(sequence, ancestors) == self.split:
                        inferred_frames[key].append(path)
        return explicit_frames or inferred_frames

    def _select_frame(self, download: Download, copies: list[Path]) -> Path:
        """Select a copy. Those in a split directory directly under the root have priority."""
        top_level_copies = [path for path in copies if path.parents[2].parent == self.data_root]
        return download.select_file(top_level_copies or copies)

    @property
    def has_labels(self) -> bool:
        return self.split != "test"

    @property
    def metainfo(self) -> dict[str, Any]:
        return {**super().metainfo, "submission": not self.has_labels}


def _infer_split(sequence: str, ancestors: list[str]) -> str | None:
    """Return the split that an ancestor directory names, or else the sequence's official split."""
    for depth, name in enumerate(ancestors):
        match = re.fullmatch(r"(uavid[_ -]?)?(train|val|test)(?:ing|id|idation)?", name)
        # A bare "test" above the sequence's parent can be an unrelated directory.
        if match and (match[1] or depth == 0):
            return match[2]
    return _SEQUENCE_SPLITS.get(re.sub(r"^seq0+", "seq", sequence))
