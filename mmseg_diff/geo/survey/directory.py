"""The survey of a whole data directory, from which ``init`` writes a config."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mmseg_diff.errors import FileError
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.audit import audit_scenes, require_two_classes
from mmseg_diff.geo.survey.bands import survey_bands
from mmseg_diff.geo.survey.holdout import Holdout, get_default_holdout, read_record
from mmseg_diff.geo.survey.holdout_choice import HoldoutChooser
from mmseg_diff.geo.survey.layout import has_split, scan_scenes
from mmseg_diff.geo.survey.leakage import describe_leaks
from mmseg_diff.geo.survey.legend import survey_legend

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DirectorySurvey:
    """``holdout`` is None if there is a ``val`` directory. ``notes`` describe each choice."""

    scenes: list[Scene]
    inputs: InputSpec
    holdout: Holdout | None
    notes: list[str]


def survey_directory(
    root: Path,
    class_table: Path | None,
    height: str,
    attribute: str | None,
    previous_holdout: Holdout | None = None,
    adapt_inputs: Callable[[InputSpec, list[Scene]], InputSpec] = lambda inputs, scenes: inputs,
) -> DirectorySurvey:
    """Infer the bands, legend and holdout of ``root``, and raise one error for all its problems.

    Args:
        previous_holdout: That of the config to be replaced, which is kept where it is valid.
        adapt_inputs: Replaces what was inferred, before the scenes are checked against it.
    """
    train_scenes, notes = scan_scenes(root, "train", height != "none")
    val_scenes, val_notes = (
        scan_scenes(root, "val", height != "none") if has_split(root, "val") else ([], [])
    )
    scenes, layout_notes = train_scenes + val_scenes, list(dict.fromkeys(notes + val_notes))
    labels = list(dict.fromkeys(scene.label for scene in scenes if scene.label))
    if not labels:
        reason = f"has no labels. Put one in labels/ for each image, such as {scenes[0].image}, "
        raise FileError(root, " ".join([f"{reason}with its name.", *layout_notes]))
    for note in layout_notes:
        logger.warning(note)
    if not val_scenes:
        train_scenes = get_default_holdout(root, scenes).select_scenes(scenes, "train")
    bands, band_notes = survey_bands(train_scenes, height)
    legend, label_notes = survey_legend(labels, class_table, attribute)
    inputs = adapt_inputs(InputSpec(bands, legend), scenes)
    audit_result = audit_scenes(scenes, inputs)
    audit_result.raise_problems()
    holdout = None
    if not val_scenes:
        holdout = _choose_holdout(root, scenes, inputs, previous_holdout)
        train_scenes, val_scenes = (holdout.select_scenes(scenes, s) for s in ("train", "val"))
    require_two_classes(train_scenes, inputs)
    # check refuses the leaks. The config is written, since it does not depend on them.
    leaks, leak_notes = describe_leaks(train_scenes, val_scenes, inputs)
    for note in dict.fromkeys(audit_result.notes + leak_notes + leaks):
        logger.warning(note)
    split_note = _describe_split(train_scenes, val_scenes)
    return DirectorySurvey(scenes, inputs, holdout, [split_note, *band_notes, *label_notes])


def _choose_holdout(
    root: Path, scenes: list[Scene], inputs: InputSpec, previous: Holdout | None
) -> Holdout:
    chooser = HoldoutChooser(scenes, inputs)
    record = read_record(root, "init") or read_record(root, "default")
    if previous and (record is None or record[0] != previous):
        record = previous, {scene.name for scene in scenes}
    if record and (holdout := chooser.extend_holdout(*record)):
        return holdout
    if record:
        logger.warning(
            "No part of the earlier holdout of %s is usable, so it is chosen anew. Train from the "
            "start, since an earlier model may have been trained on the new one.",
            root,
        )
    if holdout := chooser.choose_holdout():
        return holdout
    return get_default_holdout(root, scenes)  # The checks that follow name its faults.


def _describe_split(train_scenes: list[Scene], val_scenes: list[Scene]) -> str:
    block_count = sum(scene.region is not None for scene in val_scenes)
    if block_count == 0:
        return f"{len(train_scenes)} scenes train and {len(val_scenes)} validate."
    return (
        f"{len(train_scenes)} scenes train, and a block is held out for validation in "
        f"{block_count} of them. {len(val_scenes) - block_count} whole scenes validate."
    )
