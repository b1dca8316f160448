from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import RGB, SMALL_DDPM, SMALL_WNET, read_raster
from mmengine.config import Config
from mmengine.optim import OptimWrapper
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from mmseg_diff import config_path
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.stitching import (
    get_scene_batch_size,
    predict_scene,
    predict_scenes,
)
from mmseg_diff.models.tuning.compilation import (
    compile_for_shapes,
    compile_for_training,
    should_compile,
)
from mmseg_diff.models.tuning.convolutions import tune_convolutions
from mmseg_diff.models.tuning.precision import autocast, has_fast_bf16

CPU = torch.device("cpu")
SMALL_MODEL_OPTIONS = {
    "pkdiff": SMALL_WNET | {"model.decode_head.strides": (1,), "model.decode_head.num_steps": 3},
    "lulc_segnet": {
        "model.backbone.ddpm": SMALL_DDPM,
        "model.backbone.cnn.model_name": "resnet10t",
    },
}


def test_only_long_jobs_compile_and_only_with_a_compiler_and_bf16(monkeypatch):
    def run_once():
        return torch.ones(100, 100) @ torch.ones(100, 100)

    monkeypatch.setattr("mmseg_diff.models.tuning.compilation.Path.exists", lambda _: True)
    monkeypatch.setenv("CXX", "sh")
    monkeypatch.setattr("mmseg_diff.models.tuning.compilation.has_fast_bf16", lambda _: False)
    assert not should_compile("auto", CPU, run_once, 1e9)
    monkeypatch.setattr("mmseg_diff.models.tuning.compilation.has_fast_bf16", lambda _: True)
    assert should_compile("auto", CPU, run_once, 1e9) and not should_compile(
        "auto", CPU, run_once, 1e6
    )
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not should_compile("auto", CPU, run_once, 1e9)


@pytest.mark.parametrize("groups", [1, 2, 64])
@pytest.mark.parametrize("side, dilation", [(32, 1), (32, 2), (32, 12), (16, 6), (4, 6), (32, 36)])
def test_tuned_convolutions_have_the_gradients_of_float64(groups, side, dilation):
    """bf16 is forced, so a CPU without the instructions runs it in emulation."""
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(64, 64, 3, 1, dilation, dilation, groups, bias=False)
    maps, output_gradient = torch.randn(2, 4, 64, side, side)
    reference, reference_maps = deepcopy(conv).double(), maps.double().requires_grad_()
    expected_gradients = torch.autograd.grad(
        reference(reference_maps), (reference.weight, reference_maps), output_gradient.double()
    )
    tune_convolutions(conv)
    maps = maps.contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = conv(maps)
    is_dilated_depthwise = groups == 64 and dilation > 1
    dtype, tolerance = (torch.float32, 1e-5) if is_dilated_depthwise else (torch.bfloat16, 0.02)
    assert output.dtype == dtype
    gradients = torch.autograd.grad(output, (conv.weight, maps), output_gradient.to(dtype))
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("use_bf16", [False, True])
def test_the_tuned_path_matches_the_plain_path(training_artifacts, monkeypatch, use_bf16):
    monkeypatch.setattr("mmseg_diff.models.tuning.precision.has_fast_bf16", lambda _: use_bf16)
    scene = np.vstack(
        [
            read_raster(training_artifacts.data / f"val/{kind}/district3.tif")
            for kind in ("images", "dsm")
        ]
    )
    scene[3] -= scene[3].min()
    tuned, plain = (
        load_model(training_artifacts.model, tuned=tuned).segmentor.predict(
            [torch.from_numpy(scene)]
        )[0]
        for tuned in (True, False)
    )
    assert (tuned.pred_sem_seg.data == plain.pred_sem_seg.data).float().mean() > 0.99
    errors = (tuned.seg_logits.data.exp() - plain.seg_logits.data.exp()).abs()
    if use_bf16:
        assert errors.max() > 1e-4 and errors.mean() < 0.005  # The lower bound shows that bf16 ran.
    else:
        assert errors.max() < 1e-4


def test_the_plain_path_leaves_an_outer_autocast_in_force():
    with torch.autocast("cpu", torch.bfloat16), autocast(CPU, tuned=False):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


@pytest.mark.parametrize("family", SMALL_MODEL_OPTIONS)
def test_the_compiled_parts_trace_once_and_agree(family, mmseg_scope, monkeypatch):
    """Dynamo traces as usual. The graphs then run as they are, since Inductor takes minutes."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    cfg = Config.fromfile(config_path(f"{family}/folder.py"))
    cfg.merge_from_dict({"model.bands": dict(RGB, height="absolute"), "model.compile": True})
    cfg.merge_from_dict({"model.decode_head.num_classes": 3, **SMALL_MODEL_OPTIONS[family]})
    model, windows = MODELS.build(cfg.model), 200 * torch.rand(2, 4, 32, 32)
    model.window_size.fill_(32)
    compile_for_training(model, 1)
    samples = [
        SegDataSample(gt_sem_seg=PixelData(data=torch.randint(3, (1, 32, 32)))) for _ in windows
    ]
    optimiser = OptimWrapper(torch.optim.SGD(model.parameters(), 0.01))
    assert model.train_step(dict(inputs=windows, data_samples=samples), optimiser)[
        "loss"
    ].isfinite()
    part_count, loss_pass_count = {"pkdiff": (3, 2), "lulc_segnet": (1, 0)}[family]
    assert len(graphs) == part_count + loss_pass_count

    predictor, graph_count = WindowPredictor(model.eval()), len(graphs)
    eager = predictor(windows)
    assert len(graphs) == graph_count
    compile_for_shapes(predictor, [(32, 50)])
    tolerance = 0.02 if has_fast_bf16("cpu") else 1e-5
    torch.testing.assert_close(predictor(windows), eager, atol=tolerance, rtol=0)
    predictor(windows[:1])  # A last, partial batch.
    assert len(graphs) == graph_count + part_count


def test_compiling_keeps_small_scenes_in_one_batch(training_artifacts, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    model, batch_sizes = load_model(training_artifacts.model, compile=True).segmentor, []
    model.backbone.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    predictor = WindowPredictor(model)
    assert get_scene_batch_size(predictor, [(32, 32), (128, 128)]) == 64
    assert get_scene_batch_size(predictor, [(32, 32), (193, 128)]) == 1
    compile_for_shapes(predictor, [(32, 32)] * 100, scene_batch_size=6)
    assert len(list(predict_scenes(predictor, torch.zeros(8, 4, 32, 32)))) == 8
    assert batch_sizes == [6, 6]


def test_windows_fit_the_scene_unless_their_size_is_given(training_artifacts):
    def get_window_layout(shape, **settings):
        model = load_model(training_artifacts.model).segmentor  # It was trained on 64 px.
        model.test_cfg = replace(model.test_cfg, **settings)
        grid = WindowPredictor(model).build_grid(shape)
        return len(grid), grid.window

    assert get_window_layout((20, 100)) == (1, (20, 100))
    assert get_window_layout((200, 240)) == (4, (128, 128))
    assert (
        get_window_layout((20, 100), crop_size=64)
        == get_window_layout((20, 100), stride=48)
        == (2, (64, 64))
    )


@pytest.mark.parametrize(
    "settings, expected_batch_sizes",
    [({}, [3, 1, 4]), ({"crop_size": 64, "batch_size": 2}, [2, 1, 1, 2])],
)
def test_small_scenes_share_batches_and_keep_their_maps(
    training_artifacts, settings, expected_batch_sizes
):
    model = load_model(training_artifacts.model, tuned=False).segmentor
    model.test_cfg = replace(model.test_cfg, **settings)
    predictor, generator = WindowPredictor(model), torch.Generator().manual_seed(0)
    shapes = [(40, 50)] * 3 + [(50, 40), (200, 240)]
    scenes = [200 * torch.rand(4, *shape, generator=generator) for shape in shapes]
    scenes[1][:, :9] = torch.nan
    expected = [predict_scene(predictor, scene) for scene in scenes]
    batch_sizes = []
    model.backbone.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    torch.testing.assert_close(list(predict_scenes(predictor, scenes)), expected, atol=1e-4, rtol=0)
    assert batch_sizes[: len(expected_batch_sizes)] == expected_batch_sizes
