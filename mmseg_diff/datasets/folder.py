"""Data sets in the standard directory layout."""

from typing import Any

from mmseg.registry import DATASETS

from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.errors import FileError
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.holdout import Holdout, get_default_holdout, write_record
from mmseg_diff.geo.survey.layout import (
    has_only_unlabelled_scenes,
    has_split,
    has_training_images,
    scan_scenes,
    scan_split,
    scan_unlabelled_scenes,
)
from mmseg_diff.geo.survey.listing import list_files


@DATASETS.register_module()
class SceneFolderDataset(SceneDataset):
    """``ROOT/{train,val,test}/{images,labels,dsm}/NAME.*``, or mmseg's own layout.

    Args:
        holdout: What validates if there is no ``val`` directory, as ``init`` writes it: ``scenes``
            lists names, and ``blocks`` lists ``[name, side, pixels]``.
    """

    def __init__(
        self, *arguments: Any, holdout: dict[str, Any] | None = None, **options: Any
    ) -> None:
        self._holdout = Holdout.from_dict(holdout) if holdout else None
        super().__init__(*arguments, **options)

    def list_scenes(self) -> list[Scene]:
        if self.split == "train" and has_only_unlabelled_scenes(self.data_root):
            return []
        scenes, self.layout_notes = scan_split(
            self.data_root, self.split, self._holdout, bool(self.bands.height)
        )
        return scenes

    def list_unlabelled_scenes(self) -> list[Scene]:
        if not (self.split == "train" and self.legend):
            return []
        scenes, notes = scan_unlabelled_scenes(self.data_root, bool(self.bands.height))
        self.layout_notes += notes
        return scenes

    def full_init(self) -> None:
        """Also record the holdout of a config without one, so that new scenes cannot change it."""
        super().full_init()
        root = self.data_root
        is_divided = has_training_images(root) and not has_split(root, "val")
        if is_divided and not self._holdout:
            scenes, _ = scan_scenes(root, "train", uses_heights=False)
            names = [scene.name for scene in scenes]
            write_record(root, "default", get_default_holdout(root, scenes), names)

    @property
    def has_labels(self) -> bool:
        """A test directory may have no labels at all, and then only yields maps."""
        is_unlabelled_test = self.split == "test" and not any(scene.label for scene in self.scenes)
        return super().has_labels and not is_unlabelled_test

    def get_protocol(self) -> dict[str, Any]:
        split = self.split
        if split != "train" and not has_split(self.data_root, split):
            split = "val" if has_split(self.data_root, "val") else "held out"
        return {**super().get_protocol(), "dataset": self.data_root.resolve().name, "split": split}


@DATASETS.register_module()
class TarimDataset(SceneFolderDataset):
    """LULC-SegNet's Tarim Basin classes, in the standard layout. The data is not public."""

    LEGEND = {
        "classes": ("background", "cropland", "woodland", "Gobi", "urban bare land", "river"),
        "values": range(6),
    }


@DATASETS.register_module()
class UnlabelledDataset(SceneFolderDataset):
    """The training images of the standard layout, or else every image under ``data_root``."""

    def list_scenes(self) -> list[Scene]:
        if has_training_images(self.data_root):
            return scan_split(self.data_root, "train", self._holdout, bool(self.bands.height))[0]
        images = list_files(self.data_root)
        if not images:
            raise FileError(self.data_root, "holds no images. Check the path.")
        return [Scene(name, path) for name, path in images.items()]
