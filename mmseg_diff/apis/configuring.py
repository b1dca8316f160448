"""Writing a config for a user's data directory."""

import ast
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mmseg_diff import config_path
from mmseg_diff.apis.config_text import (
    format_assignment,
    format_comment,
    format_definition,
    format_path,
)
from mmseg_diff.errors import FileError
from mmseg_diff.files import PathLike, check_outputs, write_file_atomically
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.audit import audit_scenes
from mmseg_diff.geo.survey.directory import DirectorySurvey, survey_directory
from mmseg_diff.geo.survey.holdout import Holdout, write_record
from mmseg_diff.geo.survey.layout import (
    has_only_unlabelled_scenes,
    has_split,
    scan_unlabelled_scenes,
)
from mmseg_diff.zoo import MODEL_BASES, PAPER_MODELS, find_config, stock_model

if TYPE_CHECKING:
    from mmseg_diff.engine.reference_model import ReferenceModel

logger = logging.getLogger(__name__)

_DEFAULT_MODEL = "pkdiff-fast"
_STOCK_BASE = "baselines/stock/folder.py"
_HEADER_TEMPLATE = """\
# Written by `mmseg-diff init`. Edit it freely.
{notes}
_base_ = __import__("mmseg_diff").config_path({base!r})

data_root = {root}
{bands}
{holdout}"""
_SEGMENTOR_TEMPLATE = """\
{legend}

{model}
{schedule}
data = dict(data_root=data_root, bands=bands, legend=legend{holdout_key})
test_pipeline = [
    dict(type="LoadImageFromFile", _scope_="mmseg_diff", bands=bands),
    dict(type="PackScene"),
]
train_dataloader = dict({batch}dataset=data)
{validation}
test_dataloader = dict(dataset=dict(data, pipeline=test_pipeline))
"""
_VALIDATION_TEXT = "val_dataloader = dict(dataset=data)"
_NO_VALIDATION_TEXT = "val_dataloader = val_cfg = val_evaluator = None  # There are no labels."
_FINE_TUNING_TEMPLATE = """\
# The next two lines prevent forgetting of the earlier survey. Remove them to fit only these scenes.
custom_hooks = [dict(type="FineTuneHook")]
{}
"""
_BUILTIN_RATE_TEXT = (
    "optim_wrapper = dict(optimizer=dict(lr=_base_.optim_wrapper.optimizer.lr / 10))"
)
_STOCK_RATE_TEXT = 'optim_wrapper["optimizer"]["lr"] /= 10'
_BUILTIN_MODEL_TEMPLATE = (
    'model = dict(bands=bands, decode_head=dict(num_classes=len(legend["classes"])){})'
)
_STOCK_MODEL_TEMPLATE = """\
{settings}
model["bands"] = bands
model["decode_head"]["num_classes"] = len(legend["classes"])"""
_PRETRAINER_TEMPLATE = """\

model = dict(bands=bands)
data = dict(data_root=data_root, bands=bands{holdout_key})
{schedule}train_dataloader = dict({batch}dataset=data)
"""


def init(
    data_dir: PathLike,
    out: PathLike | None = None,
    model: str | None = None,
    classes: PathLike | None = None,
    iters: int | None = None,
    batch_size: int | None = None,
    height: str = "auto",
    attribute: str | None = None,
    start_from: PathLike | None = None,
    overwrite: bool = False,
    teacher: PathLike | None = None,
) -> Path:
    """Survey ``data_dir``, write a config for it, and return its path.

    For ``lulc-segnet``, the config of stage 1 is written beside it, as ``NAME_ddpm.py``.

    Args:
        out: The default is the name of ``data_dir`` with ``.py``, in the current directory.
        model: One of ``zoo.MODEL_BASES``, or the name or path of an mmseg config. The default is
            the model that ``start_from`` holds, or else ``pkdiff-fast``.
        classes: A class table. The default is ``classes.csv`` in ``data_dir``, if it exists.
        height: ``auto``, ``none``, ``absolute`` or ``above_ground``.
        attribute: The polygon attribute that holds the class, or ``none`` for footprints.
        start_from: A ``model.pth`` to fine-tune. Its classes may differ.
        teacher: A ``model.pth`` whose predictions the new model learns, beside the labels.
    """
    root = Path(data_dir).expanduser().resolve()
    path = Path(out or f"{root.name}.py")
    start_model, teacher_model = (_open_reference_model(path) for path in (start_from, teacher))
    if start_model:
        model = _choose_fine_tuned_model(start_model, model)
    model = model or _DEFAULT_MODEL
    if model in MODEL_BASES:
        base, model_text = MODEL_BASES[model], _BUILTIN_MODEL_TEMPLATE.format("")
    else:
        base, model_text = _STOCK_BASE, _format_stock_model(find_config(model, (*MODEL_BASES,)))
    if path.suffix != ".py":
        raise FileError(path, "cannot be a config. Give --out a name that ends in .py.")
    class_table = Path(classes) if classes else next(root.glob("[Cc]lasses.[Cc][Ss][Vv]"), None)
    has_labels, reference = not has_only_unlabelled_scenes(root), start_model or teacher_model
    unlabelled_scenes, layout_notes = scan_unlabelled_scenes(root, height != "none")
    notes: list[str] = []
    continued_bands = None

    def adapt_inputs(inputs: InputSpec, scenes: list[Scene]) -> InputSpec:
        nonlocal continued_bands
        if reference and scenes and not class_table:
            inputs = reference.adopt_legend(inputs, scenes, notes)
        if start_model and _has_same_network(start_model, model):
            continued_bands = start_model.get_continued_bands(
                inputs, scenes or unlabelled_scenes, notes
            )
        is_optional = bool(inputs.bands.height) and model not in PAPER_MODELS
        bands = continued_bands or replace(inputs.bands, height_optional=is_optional)
        return replace(inputs, bands=bands)

    if has_labels:
        previous_holdout = _read_holdout(path, root)
        survey = survey_directory(
            root, class_table, height, attribute, previous_holdout, adapt_inputs
        )
    else:
        if classes or attribute:
            reason = "has no training labels, so the classes are the model's."
            raise FileError(root, f"{reason} Leave out --classes and --attribute.")
        survey = _build_unlabelled_survey(root, reference, height)
        survey = replace(survey, inputs=adapt_inputs(survey.inputs, []))
    inputs, holdout, notes = survey.inputs, survey.holdout, survey.notes + notes
    scenes = survey.scenes + unlabelled_scenes
    audit_result = audit_scenes(unlabelled_scenes, InputSpec(inputs.bands))
    audit_result.raise_problems()
    for note in dict.fromkeys(layout_notes + audit_result.notes):
        logger.warning(note)
    if unlabelled_scenes:
        notes.append(f"A teacher will label the unlabelled scenes: {len(unlabelled_scenes)}.")
    if teacher_model:
        teacher_model.check_teacher(inputs, scenes)
    elif not (has_labels or continued_bands):
        raise FileError(
            root,
            f"has no labels, and differs from {start_from} in its network, bands or use of height. "
            "Pass that model as --teacher, or add labels.",
        )

    template_values = {
        "notes": "\n".join(map(format_comment, notes)),
        "holdout": f"{format_assignment('holdout = ', holdout.to_dict(), 88)}\n" if holdout else "",
        "holdout_key": ", holdout=holdout" if holdout else "",
        "root": format_path(root),
        "bands": format_definition("bands", inputs.bands),
        "legend": format_definition("legend", inputs.legend),
        "schedule": f"train_cfg = dict(max_iters={iters})\n" if iters else "",
        "batch": f"batch_size={batch_size}, " if batch_size else "",
        "model": model_text,
        "validation": _VALIDATION_TEXT
        if has_labels or has_split(root, "val")
        else _NO_VALIDATION_TEXT,
    }
    texts = {}
    if model == "lulc-segnet":
        ddpm_config_path = path.with_stem(f"{path.stem}_ddpm")
        optical_bands = format_definition("bands", replace(inputs.bands, height=None))
        ddpm_values = {
            **template_values,
            "bands": optical_bands,
            "notes": "# Stage 1 of LULC-SegNet: a DDPM.",
        }
        texts[ddpm_config_path] = (_HEADER_TEMPLATE + _PRETRAINER_TEMPLATE).format(
            base="lulc_segnet/folder_ddpm.py", **ddpm_values
        )
        weights_literal = format_path(Path("work_dirs", ddpm_config_path.stem, "model.pth"))
        template_values["model"] = _BUILTIN_MODEL_TEMPLATE.format(
            f", backbone=dict(ddpm_weights={weights_literal}, "
            f"ddpm_config={format_path(ddpm_config_path)})"
        )
    if start_from:
        template_values["schedule"] += f"load_from = {format_path(start_from)}\n"
    if continued_bands:
        rate_text = _BUILTIN_RATE_TEXT if model in MODEL_BASES else _STOCK_RATE_TEXT
        template_values["schedule"] += _FINE_TUNING_TEMPLATE.format(rate_text)
    if teacher:
        teacher_text = f"teacher = dict(checkpoint={format_path(teacher)}, encoder=None)\n"
        template_values["schedule"] += teacher_text
    elif continued_bands:
        template_values["schedule"] += "teacher = dict(checkpoint=load_from, label_weight=1.0)\n"
    texts[path] = (_HEADER_TEMPLATE + _SEGMENTOR_TEMPLATE).format(base=base, **template_values)

    input_paths = [class_table, start_from, teacher, *(path for s in scenes for path in s.paths)]
    if model not in MODEL_BASES:
        input_paths.append(find_config(model, (*MODEL_BASES,)))
    check_outputs(
        texts, input_paths, overwrite, lambda path: path.read_bytes() == texts[path].encode()
    )
    for note in notes:
        logger.info(note)
    for target_path, text in texts.items():
        with write_file_atomically(target_path) as temporary_path:
            temporary_path.write_bytes(text.encode())
        logger.info("Wrote %s", target_path)
    if holdout:
        write_record(root, "init", holdout, [scene.name for scene in survey.scenes])
    return path


def _open_reference_model(path: PathLike | None) -> "ReferenceModel | None":
    if not path:
        return None
    # This import loads torch, which init does not need without a checkpoint.
    from mmseg_diff.engine.reference_model import ReferenceModel

    return ReferenceModel(Path(path))


def _build_unlabelled_survey(
    root: Path, reference: "ReferenceModel | None", height: str
) -> DirectorySurvey:
    """Describe a directory that has only unlabelled images by the model that will label them."""
    if reference is None:
        raise FileError(
            root,
            "has only unlabelled images. Add train/images and train/labels, or pass a trained "
            "model with --from or --teacher.",
        )
    inputs = reference.required_inputs
    if height != "auto" and inputs.bands.height:
        kind = None if height == "none" else height
        inputs = replace(inputs, bands=replace(inputs.bands, height=kind))
    note = f"There are no training labels, so the classes and bands are those of {reference.path}."
    return DirectorySurvey([], inputs, None, [note])


def _has_same_network(start_model: "ReferenceModel", model: str) -> bool:
    from mmengine.config import Config

    from mmseg_diff.models.record_merge import is_same_family

    if model in MODEL_BASES:
        config = Config.fromfile(config_path(MODEL_BASES[model])).model
    else:
        config = stock_model(find_config(model, (*MODEL_BASES,)))
    return start_model.record is not None and is_same_family(config, start_model.record["model"])


def _choose_fine_tuned_model(start_model: "ReferenceModel", model: str | None) -> str | None:
    """Return the model whose losses and optimiser suit the network in a checkpoint."""
    from mmengine.config import Config

    from mmseg_diff.models.record_merge import identify_model, is_same_family

    checkpoint_path, record = start_model.path, start_model.record
    if record is None or (model and model not in MODEL_BASES):
        return model
    stored_name = identify_model(record["model"])
    config = Config.fromfile(config_path(MODEL_BASES[model or stored_name])).model
    keeps_network = is_same_family(config, record["model"])
    if model is None and not keeps_network:
        raise FileError(
            checkpoint_path, "holds no mmseg_diff model. Pass the --model that it was trained as."
        )
    if model not in (None, stored_name) and keeps_network:
        raise FileError(
            checkpoint_path,
            f"holds a {stored_name} model, and fine-tuning keeps its network, so "
            f"it cannot become {model}. Leave out --model, or leave out --from.",
        )
    return model or stored_name


def _format_stock_model(source: Path) -> str:
    """Return source text for the model, optimiser and schedule of an mmseg config."""
    # These imports load torch, which init does not need for mmseg_diff's models.
    from mmengine.config import Config

    from mmseg_diff.comparison.baselines import build_baseline_settings

    window_size = Config.fromfile(config_path(_STOCK_BASE)).train_dataloader.dataset.window_size
    lines = [
        format_assignment(f"{key} = ", value, 96 - len(key))
        for key, value in build_baseline_settings(source, window_size).items()
    ]
    return _STOCK_MODEL_TEMPLATE.format(settings="\n".join(lines))


def _read_holdout(config: Path, root: Path) -> Holdout | None:
    """Return the holdout in an earlier config for ``root``, without executing the config."""
    with suppress(OSError, SyntaxError, ValueError, KeyError):
        values = {
            ast.unparse(node.targets[0]): node.value
            for node in ast.parse(config.read_bytes()).body
            if isinstance(node, ast.Assign)
        }
        if ast.literal_eval(values["data_root"]) == str(root):
            return Holdout.from_dict(ast.literal_eval(values["holdout"]))
    return None
