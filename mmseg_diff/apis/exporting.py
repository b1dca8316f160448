"""Exporting a model to ONNX."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mmseg_diff.engine import deepness
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.errors import FileError, InputError
from mmseg_diff.files import PathLike, check_outputs, write_file_atomically
from mmseg_diff.geo.bands import Bands
from mmseg_diff.imports import import_extra, import_user_modules
from mmseg_diff.limits import check_window
from mmseg_diff.models.segmentors.diffusion import MAX_UNROLLED_STAGES, DiffusionSegmentor
from mmseg_diff.models.segmentors.scene import SceneSegmentor


class _ExportedModel(nn.Module):
    """Maps unnormalised pixels to probabilities. The noise is a constant of the graph."""

    noise: Tensor | None

    def __init__(self, segmentor: SceneSegmentor) -> None:
        super().__init__()
        self.segmentor = segmentor
        self.register_buffer("noise", segmentor.draw_noise())

    def forward(self, pixels: Tensor) -> Tensor:
        return self.segmentor.compute_window_logits(pixels, self.noise).softmax(1)


def export(
    model: PathLike,
    out: PathLike,
    window_size: int | None = None,
    steps: int | None = None,
    overwrite: bool = False,
    imports: Sequence[str] = (),
    target: str | None = None,
    pixel_size: float | None = None,
) -> Path:
    """Write a graph from ``pixels`` (batch, channels, H, W) to ``probabilities``, in float32.

    The last channel of a model with height is height above ground, or NaN if there is none.
    Classes, palette and bands are in the file's metadata.

    Args:
        window_size: Fix H and W. By default, PKDiff-Fast takes any multiples of 128, and other
            models the window that they were trained on.
        steps: Denoising steps, overriding the model's ``num_steps``.
        imports: Modules, by name or path, that register the model's custom components.
        target: ``"deepness"`` writes the graph and metadata for that QGIS plugin instead.
        pixel_size: For Deepness, the pixel size in metres, overriding the model's.
    """
    path = Path(out)
    if path.suffix.lower() != ".onnx":
        raise FileError(path, "has no ONNX extension. End its name in .onnx.")
    if target not in (None, "deepness"):
        raise InputError(f"target is {target!r}. Use 'deepness' or None.")
    if pixel_size is not None and target is None:
        raise InputError("--pixel-size applies only to Deepness. Omit it, or pass --for deepness.")
    check_outputs([path], [model], overwrite)
    import_extra("onnxscript", "onnx")
    import_user_modules(imports)
    loaded_model = load_model(Path(model), steps=steps, tuned=False)
    segmentor = loaded_model.segmentor
    if (
        isinstance(segmentor, DiffusionSegmentor)
        and len(segmentor.decode_head.list_stages()) > MAX_UNROLLED_STAGES
    ):
        max_steps = MAX_UNROLLED_STAGES // len(segmentor.decode_head.strides)
        raise FileError(model, f"has too many steps to unroll. Pass --steps {max_steps} or fewer.")
    if getattr(segmentor.backbone, "ddpm", None) is not None:
        raise FileError(model, "clusters DDPM features, which ONNX does not support. Use predict.")

    size = [window_size] * 2 if window_size else segmentor.window_size.tolist()
    check_window(size, "The window")
    inputs = loaded_model.inputs.to_dict()
    metadata = {
        "classes": json.dumps(inputs["legend"]["classes"]),
        "palette": json.dumps(inputs["legend"]["palette"]),
        "bands": json.dumps(inputs["bands"]),
    }
    if target == "deepness":
        side, overlap = max(size), segmentor.test_cfg.overlap
        metadata |= deepness.build_metadata(model, loaded_model.inputs, side, overlap, pixel_size)
        program = _trace_for_deepness(segmentor, loaded_model.inputs.bands, side)
    else:
        multiple = None if window_size else segmentor.get_size_multiple()
        program = _trace_with_dynamic_shapes(segmentor, size, multiple)
    program.model.metadata_props.update(metadata)
    with write_file_atomically(path) as temporary_path:
        program.save(temporary_path, external_data=False)
    return path


def _trace_with_dynamic_shapes(
    segmentor: SceneSegmentor, size: Sequence[int], multiple: int | None
) -> torch.onnx.ONNXProgram:
    """The batch size is free. So are the sides, if they are to be multiples of ``multiple``."""
    dynamic_shapes = {0: torch.export.Dim("batch")}
    if multiple:
        size = [2 * multiple, 3 * multiple]
        dynamic_shapes |= {
            2: multiple * torch.export.Dim("rows"),
            3: multiple * torch.export.Dim("columns"),
        }
    example_input = torch.zeros(2, segmentor.bands.channels, *size)
    return _trace_module(_ExportedModel(segmentor), example_input, dynamic_shapes=(dynamic_shapes,))


def _trace_for_deepness(
    segmentor: SceneSegmentor, bands: Bands, side: int
) -> torch.onnx.ONNXProgram:
    adapter = deepness.DeepnessInput(bands)
    program = _trace_module(
        nn.Sequential(adapter, _ExportedModel(segmentor)),
        torch.zeros(1, adapter.channel_count, side, side),
        opset_version=deepness.OPSET_VERSION,
    )
    program.model.ir_version = deepness.IR_VERSION
    return program


def _trace_module(
    module: nn.Module, example_input: Tensor, **options: Any
) -> torch.onnx.ONNXProgram:
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            (example_input,),
            input_names=["pixels"],
            output_names=["probabilities"],
            dynamo=True,
            **options,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    return program
