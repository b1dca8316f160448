"""Checking a config's data before training on it."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from mmseg_diff.datasets.base import SceneDataset, build_unchecked_dataset
from mmseg_diff.datasets.folder import SceneFolderDataset
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.errors import FileError, InputError
from mmseg_diff.files import PathLike, check_outputs
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import IGNORE, UNKNOWN
from mmseg_diff.geo.survey.audit import AuditResult, audit_scenes, require_two_classes
from mmseg_diff.geo.survey.layout import INPUT_DIRECTORY_NAMES, UNLABELLED_SPLITS
from mmseg_diff.geo.survey.leakage import describe_leaks
from mmseg_diff.geo.survey.sampling import sample_evenly_spaced_items
from mmseg_diff.geo.writers import pictures

_SHEET_NAME = "contact_sheet.png"
_SHEET_SCENE_COUNT, _SHEET_COLUMN_COUNT, _SHEET_WINDOW_SIZE = 12, 2, 256


@dataclass
class DataReport:
    """Problems and notes, each split's pixel count by class, and the contact sheet's path."""

    findings: AuditResult
    pixels: dict[str, dict[str, int]]
    sheet: Path | None


def check(
    config: PathLike,
    out: PathLike | None = None,
    cfg_options: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> DataReport:
    """Read every pixel of every split. Problems in the data are returned, not raised.

    Args:
        out: The contact sheet's path. The default is ``work_dirs/CONFIG_NAME/contact_sheet.png``.
        overwrite: Replace a picture that mmseg_diff did not write. An input is never replaced.
    """
    sheet_path = Path(out or Path("work_dirs", Path(config).stem, _SHEET_NAME))
    if sheet_path.suffix.lower() not in (".png", ".jpg"):
        raise FileError(
            sheet_path, "has no image extension for the contact sheet. End its name in .png."
        )
    audit_result, pixel_counts = AuditResult(), {}
    datasets = _build_distinct_datasets(load_config(config, cfg_options), audit_result)
    _check_sheet_path(sheet_path, Path(config), list(datasets.values()), overwrite)
    for split, dataset in datasets.items():
        audit_result.notes += dataset.layout_notes
        legend = dataset.inputs.legend
        split_result = audit_scenes(dataset.scenes, dataset.inputs, thorough=True)
        audit_result.add(split_result)
        unlabelled_inputs = InputSpec(dataset.bands)
        audit_result.add(audit_scenes(dataset.unlabelled_scenes, unlabelled_inputs, thorough=True))
        if legend and split == "train" and dataset.scenes and not split_result.problems:
            audit_result.run_check(partial(require_two_classes, dataset.scenes, dataset.inputs))
        # A benchmark's splits are fixed, and its georeferences are unreliable.
        if legend and split != "train" and isinstance(datasets.get("train"), SceneFolderDataset):
            problems, notes = describe_leaks(
                datasets["train"].scenes, dataset.scenes, dataset.inputs
            )
            audit_result.add(AuditResult(problems, notes))
        if legend and dataset.scenes:
            counts = dict(zip(legend.classes, split_result.pixels.tolist(), strict=False))
            pixel_counts[split] = {
                **counts,
                "(ignored)": int(split_result.pixels[[UNKNOWN, IGNORE]].sum()),
            }
            if split != "train" and not (split_result.problems or any(counts.values())):
                audit_result.problems.append(
                    f"{split} has no labelled pixel, so it gives no score. Add labels to it or, "
                    "without a val directory, run init again."
                )
            audit_result.notes += [
                f"{split} has no {name!r}." for name, count in counts.items() if not count
            ]
    audit_result.notes = list(dict.fromkeys(audit_result.notes))
    sheet = _draw_contact_sheet(datasets["train"]) if "train" in datasets else None
    if sheet is not None:
        pictures.save_picture(sheet, sheet_path)
    return DataReport(audit_result, pixel_counts, None if sheet is None else sheet_path)


def _check_sheet_path(
    path: Path, config: Path, datasets: list[SceneDataset], overwrite: bool
) -> None:
    """Raise if the sheet would replace a user's file, or would be listed as an input later."""
    inputs = [file for dataset in datasets for file in dataset.list_input_files()]
    check_outputs([path], [config, *inputs], overwrite, _is_own_sheet)
    directories = {scene.image.parent for dataset in datasets for scene in dataset.scenes}
    splits = ("", "train", "val", "test", *UNLABELLED_SPLITS)
    for root, split in product({data.data_root for data in datasets}, splits):
        directories |= {root / split / name for name in INPUT_DIRECTORY_NAMES}
    for directory in directories:
        if (path.parent.resolve() / path.name).is_relative_to(directory.resolve()):
            raise FileError(
                path, f"is in {directory}, which holds the inputs. Choose another output path."
            )


def _is_own_sheet(path: Path) -> bool:
    """Release 0.2 did not mark its sheets, which are identified by their default path."""
    is_default_path = path.name == _SHEET_NAME and path.parent.parent == Path("work_dirs")
    return is_default_path or pictures.is_own_picture(path)


def _build_distinct_datasets(cfg: Config, audit_result: AuditResult) -> dict[str, SceneDataset]:
    datasets: dict[str, SceneDataset] = {}
    for split in ("train", "val", "test"):
        if loader := cfg.get(f"{split}_dataloader"):
            try:
                dataset = build_unchecked_dataset(loader.dataset)
            except InputError as error:
                audit_result.problems.append(str(error))
                continue
            if all(dataset.scenes != other.scenes for other in datasets.values()):
                datasets[split] = dataset
            if not (dataset.scenes or cfg.get("val_dataloader")):  # No split has labels.
                break
    return datasets


def _draw_contact_sheet(dataset: SceneDataset) -> np.ndarray | None:
    """Draw the image, height and label of one training crop from each sampled scene."""
    bands, legend, cells = dataset.bands, dataset.legend, []
    size = (_SHEET_WINDOW_SIZE, _SHEET_WINDOW_SIZE)
    for index, scene in enumerate(sample_evenly_spaced_items(dataset.scenes, _SHEET_SCENE_COUNT)):
        try:
            crop = dataset.crops.read_crop(np.random.RandomState([0, index]), size, scene)
        except InputError:
            continue  # audit_scenes has reported this error.
        pixels = crop["img"].transpose(2, 0, 1)
        panels = [pictures.render_image(pixels[: bands.optical])]
        if bands.height:
            panels.append(pictures.render_height(pixels[-1], bands.height_scale))
        if legend:
            panels.append(pictures.render_classes(crop["gt_seg_map"], legend.palette))
        cells.append(pictures.add_caption(pictures.join_horizontally(panels, 2), scene.name))
    if not cells:
        return None
    cells += [np.full_like(cells[0], 255)] * (-len(cells) % _SHEET_COLUMN_COUNT)
    rows = [
        cells[start : start + _SHEET_COLUMN_COUNT]
        for start in range(0, len(cells), _SHEET_COLUMN_COUNT)
    ]
    sheet = np.vstack([pictures.join_horizontally(row, 16) for row in rows])
    return pictures.add_legend(sheet, legend.classes, legend.palette) if legend else sheet
