"""The base data set: whole scenes for testing, and random crops for training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from mmengine.dataset import Compose
from mmseg.registry import DATASETS
from numpy.random import RandomState
from torch.utils.data import Dataset

from mmseg_diff.datasets.augmentation import augment_crop, build_mosaic
from mmseg_diff.datasets.crops import CropReader
from mmseg_diff.datasets.loading import read_results
from mmseg_diff.errors import ConfigError, FileError
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.sources import list_source_files
from mmseg_diff.geo.scene import ReaderPool, limit_block_cache
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.audit import audit_scenes, require_two_classes
from mmseg_diff.geo.survey.stored_encoding import adopt_stored_encoding
from mmseg_diff.geo.writers import pictures
from mmseg_diff.limits import check_in_memory_size, check_window
from mmseg_diff.tiling.settings import expand_size

_CROPS_PER_EPOCH = 1 << 20
_MAX_UNLABELLED_OVERSAMPLING = 4


class SceneDataset(Dataset):
    """Subclasses list the scenes of a split.

    Args:
        bands: The fields of :class:`Bands`, as the model has them.
        legend: The fields of :class:`Legend`, which override ``LEGEND``.
        window_size: With it, item ``i`` is a random crop that depends on ``i`` alone, and so does
            its augmentation. Without it, item ``i`` is a whole scene.
        scale_range: A crop is magnified by a random factor in this range.
        mosaic: Make each crop of four quadrants from different locations, which diversifies a
            small batch. Each passes through all but the last (packing) step of ``pipeline``.
        balance_classes: Draw crops where the labels are, and rare classes more often.
    """

    LEGEND: dict[str, Any] = {}
    #: Classes that the benchmark excludes from its mean scores.
    EXCLUDED: tuple[str, ...] = ()
    #: A crop is the whole scene, resized.
    RESIZES_SCENES = False
    # mmseg's confusion_matrix.py reads these two, and METAINFO.
    ignore_index = IGNORE
    reduce_zero_label = False

    def __init__(
        self,
        data_root: str,
        bands: dict[str, Any],
        split: str = "train",
        legend: dict[str, Any] | None = None,
        window_size: int | Sequence[int] | None = None,
        scale_range: tuple[float, float] = (1.0, 1.0),
        pipeline: Sequence[Any] = (),
        lazy_init: bool = False,
        mosaic: bool = False,
        balance_classes: bool = False,
    ) -> None:
        self.data_root, self.split = Path(data_root).expanduser(), split
        if not self.data_root.is_dir():
            raise FileError(
                data_root,
                "does not exist. Correct data_root in the config or, "
                "for a benchmark, set MMSEG_DIFF_DATA_ROOT to the download's parent directory.",
            )
        inputs = InputSpec.from_dict(bands, {**self.LEGEND, **(legend or {})})
        self.bands, self.legend = inputs.bands, inputs.legend
        self.window = expand_size(window_size) if window_size else None
        if self.window:
            check_window(self.window, "window_size")
        self.scale_range, self.mosaic, self.pipeline = scale_range, mosaic, Compose(pipeline)
        self.balance_classes = balance_classes
        #: Notes on the files that ``list_scenes`` skipped.
        self.layout_notes: list[str] = []
        self.scenes = self.list_scenes()
        self.unlabelled_scenes = self.list_unlabelled_scenes()
        self._unlabelled_crops: CropReader | None = None
        if "applies_scaling" not in bands and self.scenes:  # init always writes that key.
            self.bands = adopt_stored_encoding(self.bands, self.scenes[0])
        if pipeline and not self.window:
            # mmseg's confusion_matrix.py pairs test item i with the i-th sorted file name.
            self.scenes = sorted(self.scenes, key=_get_picture_name)
        self.readers = ReaderPool(self.inputs)
        self.notes: list[str] | None = None
        if not lazy_init:
            self.full_init()

    def list_scenes(self) -> list[Scene]:
        raise NotImplementedError

    def list_unlabelled_scenes(self) -> list[Scene]:
        """Return further training scenes, which are used once a teacher has labelled them."""
        return []

    def list_input_files(self) -> list[Path]:
        """Return every file that the scenes read, with sidecars and the members of VRTs."""
        scenes = self.scenes + self.unlabelled_scenes
        return list_source_files(dict.fromkeys(path for s in scenes for path in s.paths))

    @property
    def has_labels(self) -> bool:
        return self.legend is not None

    def get_protocol(self) -> dict[str, Any]:
        """Return the evaluation protocol, which is reported with the scores."""
        return {"dataset": type(self).__name__, "split": self.split, "labels": "full"}

    def full_init(self) -> None:
        """Validate all scenes before a run starts, and raise one error for all invalid files."""
        if self.notes is None:
            audit_result = audit_scenes(self.scenes, self.inputs)
            audit_result.add(audit_scenes(self.unlabelled_scenes, InputSpec(self.bands)))
            audit_result.raise_problems()
            for scene, shape in () if self.window else zip(self.scenes, self.shapes, strict=True):
                check_in_memory_size(scene.image, prod(shape))
            if self.legend and self.split == "train" and self.scenes:
                require_two_classes(self.scenes, self.inputs)
            if self.window and self.scenes and self.crops.balance_classes:
                _ = self.crops.label_index  # Built here, so that data workers inherit it.
            self.notes = [*self.layout_notes, *audit_result.notes]

    @property
    def metainfo(self) -> dict[str, Any]:
        if self.legend is None:
            return {}
        return {
            "classes": list(self.legend.classes),
            "palette": [list(colour) for colour in self.legend.palette],
            "excluded": list(self.EXCLUDED),
            "protocol": self.get_protocol(),
        }

    @property
    def METAINFO(self) -> dict[str, Any]:
        return self.metainfo

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        regions = (self.readers[scene].region for scene in self.scenes)
        return [(region.height, region.width) for region in regions]

    @property
    def inputs(self) -> InputSpec:
        return InputSpec(self.bands, self.legend if self.has_labels else None)

    @cached_property
    def crops(self) -> CropReader:
        scale_range = None if self.RESIZES_SCENES else self.scale_range
        balance_classes = self.balance_classes and self.has_labels
        return CropReader(self.scenes, self.readers, scale_range, balance_classes)

    def set_pseudo_labels(self, paths: Mapping[Scene, Path]) -> None:
        """Draw crops with a teacher's labels of the training scenes, or of unlabelled scenes."""
        is_unlabelled = not paths.keys().isdisjoint(self.unlabelled_scenes)
        scenes = [
            replace(scene, pseudo_label=paths.get(scene))
            for scene in (paths if is_unlabelled else self.scenes)
        ]
        # On another survey, a teacher's rare classes are mostly errors, which balancing amplifies.
        options = {"balanced_fraction": 0.0} if is_unlabelled else {}
        crops = CropReader(scenes, self.readers, self.scale_range, True, **options)
        area = crops.label_index.area
        if not (is_unlabelled and self.scenes):
            self.crops = crops
        elif area:
            fraction = area / (area + self.crops.label_index.area)
            self._unlabelled_crops = crops
            self._unlabelled_share = min(_MAX_UNLABELLED_OVERSAMPLING * fraction, 0.5)

    def __len__(self) -> int:
        return _CROPS_PER_EPOCH if self.window else len(self.scenes)

    @limit_block_cache()
    def __getitem__(self, index: int) -> Any:
        if self.window:
            return self._sample_crop(index, self.window)
        reader = self.readers[self.scenes[index]]
        return self.pipeline(read_results(reader, reader.region))

    def __iter__(self) -> Iterator[Any]:
        """Yield every scene, or with ``window_size`` one preview crop of every scene.

        Data loaders index the data set. mmseg's ``browse_dataset.py`` iterates over it, and
        requires 8-bit BGR inputs, so a preview's ``inputs`` are not in the model's format.
        """
        for index, scene in enumerate(self.scenes):
            if not self.window:
                yield self[index]
                continue
            item = self._sample_crop(index, self.window, scene)
            rgb = pictures.render_image(item["inputs"][: self.bands.optical].numpy())
            item["data_samples"].set_metainfo({"img_path": _get_picture_name(scene)})
            yield {**item, "inputs": torch.from_numpy(rgb).permute(2, 0, 1).flip(0)}

    def _sample_crop(self, crop_id: int, size: Sequence[int], scene: Scene | None = None) -> Any:
        read_crop = partial(self._read_crop, scene=scene)
        build_crop = build_mosaic if self.mosaic else augment_crop
        return build_crop(read_crop, self.pipeline, crop_id, size)

    def _read_crop(
        self, generator: RandomState, size: Sequence[int], scene: Scene | None
    ) -> dict[str, Any]:
        if self._unlabelled_crops and generator.random() < self._unlabelled_share:
            return self._unlabelled_crops.read_crop(generator, size)
        return self.crops.read_crop(generator, size, scene)


def is_scene_data(config: dict[str, Any]) -> bool:
    type_name = config.get("type")
    return isinstance(type_name, str) and issubclass(
        DATASETS.get(type_name) or object, SceneDataset
    )


def build_unchecked_dataset(config: dict[str, Any]) -> SceneDataset:
    """Build a data set without its pipeline, and without validating its files."""
    if not is_scene_data(config):
        raise ConfigError(
            "dataset.type",
            f"is {config.get('type')}, which is not a scene data set. See mmseg-diff init.",
        )
    return DATASETS.build({**config, "pipeline": (), "lazy_init": True})


def _get_picture_name(scene: Scene) -> str:
    return f"{scene.name.replace('/', '_')}.png"
