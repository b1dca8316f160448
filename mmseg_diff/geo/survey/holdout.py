"""The division of one directory's scenes into training and validation, and its record."""

import json
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rasterio.windows import Window

from mmseg_diff.errors import ConfigError, InputError
from mmseg_diff.files import write_file_atomically
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.listing import normalise_name

HOLDOUT_DIVISOR = 5
SIDES = ("right", "left", "bottom", "top")

#: One of ``SIDES``, and the width in pixels of the strip along it.
Block = tuple[str, int]


@dataclass(frozen=True)
class Holdout:
    """The validation part of a directory. All else trains, including the scenes added later.

    Attributes:
        blocks: By scene name in normal form, the block that is held out, or None for all of it.
    """

    blocks: dict[str, Block | None] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Holdout":
        try:
            blocks: dict[str, Block | None] = dict.fromkeys(values.get("scenes", ()))
            for name, side, size in values.get("blocks", ()):
                blocks[name] = SIDES[SIDES.index(side)], max(int(size), 1)
            return cls({normalise_name(name): block for name, block in blocks.items()})
        except (AttributeError, TypeError, ValueError) as error:
            raise ConfigError(
                "holdout",
                "must be dict(scenes=[NAME, ...], blocks=[[NAME, SIDE, PIXELS], ...]), where "
                f"SIDE is one of {SIDES}.",
            ) from error

    def to_dict(self) -> dict[str, list]:
        items = sorted(self.blocks.items())
        return {
            "scenes": [name for name, block in items if block is None],
            "blocks": [[name, *block] for name, block in items if block],
        }

    def select_scenes(self, scenes: Sequence[Scene], split: str) -> list[Scene]:
        """Return the parts of ``scenes`` that train or, for any other ``split``, that validate."""
        selected_scenes, is_holdout = [], split != "train"
        for scene in scenes:
            name = normalise_name(scene.name)
            if block := self.blocks.get(name):
                region = compute_region(read_shape(scene), block, is_holdout)
                selected_scenes.append(replace(scene, region=region))
            elif (name in self.blocks) == is_holdout:
                selected_scenes.append(scene)
        return selected_scenes


def read_shape(scene: Scene) -> tuple[int, int]:
    with open_raster(scene.image) as raster:
        return raster.shape


def compute_region(shape: tuple[int, int], block: Block, is_holdout: bool) -> Window:
    """Return the window of ``block``, or unless ``is_holdout`` that of the rest of the scene."""
    (height, width), (side, size) = shape, block
    is_vertical = side in ("left", "right")
    length = width if is_vertical else height
    size = min(size, length - 1)
    size = size if is_holdout else length - size
    start = length - size if (side in ("right", "bottom")) == is_holdout else 0
    return Window(start, 0, size, height) if is_vertical else Window(0, start, width, size)


def shuffle_scenes(scenes: Sequence[Scene]) -> list[Scene]:
    return sorted(scenes, key=lambda s: zlib.crc32(s.name.encode(errors="surrogateescape")))


def get_default_block(shape: tuple[int, int]) -> Block:
    return "right" if shape[1] >= shape[0] else "bottom", max(max(shape) // HOLDOUT_DIVISOR, 1)


def get_default_holdout(root: Path, scenes: Sequence[Scene]) -> Holdout:
    """Return the holdout of a config that has none: the recorded one, or else one by names.

    That is a fifth of the scenes or, with fewer than five, the last fifth of each longer axis.
    """
    record = read_record(root, "default")
    if record and any(normalise_name(scene.name) in record[0].blocks for scene in scenes):
        return record[0]
    if len(scenes) < HOLDOUT_DIVISOR:
        return Holdout({normalise_name(s.name): get_default_block(read_shape(s)) for s in scenes})
    holdout_scenes = shuffle_scenes(scenes)[: len(scenes) // HOLDOUT_DIVISOR]
    return Holdout(dict.fromkeys(normalise_name(scene.name) for scene in holdout_scenes))


def _get_record_path(root: Path, author: str) -> Path:
    return root / f".holdout-{author}.json"


def read_record(root: Path, author: str) -> tuple[Holdout, set[str]] | None:
    """Return the holdout that :func:`write_record` stored, and the names of all scenes then."""
    with suppress(OSError, ValueError, KeyError):
        values = json.loads(_get_record_path(root, author).read_bytes())
        return Holdout.from_dict(values), set(values["names"])
    return None


def write_record(root: Path, author: str, holdout: Holdout, names: Collection[str]) -> None:
    """Store a holdout in ``root``, unless that is read-only, so that it survives new scenes.

    Args:
        author: ``init``, or ``default`` for the training of a config that has no holdout.
    """
    all_names = {*map(normalise_name, names), *holdout.blocks}
    if read_record(root, author) == (holdout, all_names):
        return
    with (
        suppress(OSError, InputError),
        write_file_atomically(_get_record_path(root, author)) as path,
    ):
        path.write_text(json.dumps({**holdout.to_dict(), "names": sorted(all_names)}))
