"""mmseg's analysis tools and inference interfaces, unchanged, on our configs."""

import json
import re
import runpy
import shutil
from unittest.mock import Mock, patch

import matplotlib
import numpy as np
import pytest
from helpers import REPO, get_mmseg_tool_path, read_raster, run_mmseg_tool, write_raster

from mmseg_diff import apis
from mmseg_diff.datasets.town import write_town
from mmseg_diff.errors import InputError
from mmseg_diff.models.segmentors.scene import SceneSegmentor

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_confusion_matrix_tool(config):
    """Return the matrix and the class names that the tool would plot for the maps in ``maps``."""
    script, plot = str(get_mmseg_tool_path("analysis_tools/confusion_matrix.py")), Mock()
    main = runpy.run_path(script)["main"]
    main.__globals__["plot_confusion_matrix"] = plot
    with patch("sys.argv", [script, str(config), "maps", "matrix"]):
        main()
    matrix, class_names = plot.call_args.args
    return matrix.tolist(), class_names


def write_two_colour_data(root, band_count, with_height):
    """Scenes of one class each. ``area1-b.png`` sorts first, although ``area1`` precedes it."""
    for split in ("train", "val"):
        for index, name in enumerate(["area1", "area1-b"]):
            image = np.full((band_count, 64, 64), 1000, np.uint16)
            image[0, :, 32:] = 9000
            write_raster(root / split / f"images/{name}.tif", image + (split == "val"))
            write_raster(root / split / f"labels/{name}.tif", np.full((64, 64), index, np.uint8))
            if with_height:
                dsm = np.linspace(250, 260, 64 * 64, dtype=np.float32).reshape(64, 64)
                write_raster(root / split / f"dsm/{name}.tif", dsm)
    return apis.init(root, root / "config.py")


def test_get_flops_counts_a_model_without_height(training_artifacts, capsys):
    options = ["--shape", 64, "--cfg-options", "model.bands.height=None"]
    run_mmseg_tool("analysis_tools/get_flops.py", training_artifacts.config, *options)
    assert re.search(r"Flops: [\d.]+M\nParams: [\d.]+K", capsys.readouterr().out)
    with pytest.raises(InputError, match=r"get_flops\.py.*model\.bands\.height=None"):
        run_mmseg_tool("analysis_tools/get_flops.py", training_artifacts.config, "--shape", 64)


def test_confusion_matrix_equals_our_metric(training_artifacts, tmp_path):
    apis.test(
        training_artifacts.config,
        training_artifacts.model,
        tmp_path / "test",
        out=tmp_path / "maps",
    )
    expected = json.loads((tmp_path / "test/metrics.json").read_text())
    actual = run_confusion_matrix_tool(training_artifacts.config)
    assert actual == (expected["confusion"], expected["classes"])


def test_confusion_matrix_pairs_each_map_with_its_scene(tmp_path):
    config = write_two_colour_data(tmp_path / "data", 3, False)
    for label in (tmp_path / "data/val/labels").iterdir():
        write_raster(tmp_path / f"maps/{label.stem}.png", read_raster(label), georeferenced=False)
    assert run_confusion_matrix_tool(config)[0] == [[64 * 64, 0], [0, 64 * 64]]


@pytest.mark.parametrize("band_count, with_height", [(3, False), (4, True), (1, True)])
def test_browse_dataset_draws_every_scene_once(tmp_path, monkeypatch, band_count, with_height):
    config = write_two_colour_data(tmp_path / "data", band_count, with_height)
    options = ["visualizer.alpha=0", "train_dataloader.dataset.window_size=64"]
    options += ["train_dataloader.dataset.mosaic=False"]
    # mmengine shares a visualizer by its name within a process.
    monkeypatch.setattr("mmseg.visualization.SegLocalVisualizer._instance_dict", {})
    run_mmseg_tool(
        "analysis_tools/browse_dataset.py",
        config,
        "--output-dir",
        "out",
        "--not-show",
        "--cfg-options",
        *options,
    )
    assert {path.name for path in tmp_path.glob("out/*")} == {"area1.png", "area1-b.png"}
    red, _, blue = read_raster(tmp_path / "out/area1.png") > 200
    assert red.mean() == 0.5 and blue.mean() == (0.5 if band_count == 1 else 0)


def test_benchmark_times_a_model_with_height(training_artifacts, tmp_path):
    write_town(tmp_path / "small", size=64, train=1, val=1)
    (tmp_path / "timed.py").write_text(
        f"_base_ = {str(training_artifacts.config)!r}\n"
        'test_dataloader = dict(sampler=dict(type="InfiniteSampler"))\n'
        'test_dataloader["dataset"] = dict(data_root="small")\n'
    )
    arguments = "timed.py", training_artifacts.model, "--work-dir", "timing"
    with patch.object(
        SceneSegmentor, "predict", autospec=True, side_effect=SceneSegmentor.predict
    ) as predict:
        run_mmseg_tool("analysis_tools/benchmark.py", *arguments)
    assert [tuple(call.args[1][0].shape) for call in predict.call_args_list] == [(4, 64, 64)] * 200
    assert "average_fps" in json.loads(next(tmp_path.glob("timing/*.json")).read_text())


def test_the_inference_interfaces_draw_a_model_with_height(training_artifacts, tmp_path):
    from mmseg.apis import MMSegInferencer, inference_model, init_model, show_result_pyplot

    path = str(training_artifacts.data / "val/images/district3.tif")
    model = init_model(str(training_artifacts.config), str(training_artifacts.model), "cpu")
    result = inference_model(model, path)
    classes = result.pred_sem_seg.data[0].numpy()
    colours = np.array(model.dataset_meta["palette"])[classes]
    expected = (read_raster(path).transpose(1, 2, 0) + colours) // 2
    options = dict(opacity=0.5, with_labels=False)
    assert np.array_equal(show_result_pyplot(model, path, result, show=False, **options), expected)

    inferencer = MMSegInferencer(
        str(training_artifacts.config), str(training_artifacts.model), device="cpu"
    )
    output = inferencer(path, return_vis=True, **options)
    assert np.array_equal(output["predictions"], classes)
    assert np.array_equal(output["visualization"], expected)
    array = np.vstack(
        [read_raster(path), read_raster(training_artifacts.data / "val/dsm/district3.tif")]
    ).transpose(1, 2, 0)
    assert (inferencer(array)["predictions"] == classes).mean() > 0.99


def test_the_examples_of_the_manual_run(training_artifacts, tmp_path, mmseg_scope):
    from mmengine.config import Config
    from mmseg.registry import MODELS

    shutil.copytree(training_artifacts.model.parent, "work_dirs/survey")
    shutil.copy(training_artifacts.config, "survey.py")
    for kind in ("images", "dsm"):
        write_raster(
            tmp_path / f"survey/val/{kind}/south.tif",
            read_raster(training_artifacts.data / f"val/{kind}/district3.tif"),
        )
    page, namespace = (REPO / "docs/mmseg.md").read_text(), {}
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec("".join(code for code in examples if "show_result_pyplot" in code), namespace)
    assert (
        read_raster("overlay.png").shape
        == read_raster("inferred/vis/south.tif").shape
        == (3, 160, 160)
    )

    (tmp_path / "loveda.py").write_text(next(code for code in examples if "loveda.py" in code))
    config = Config.fromfile("loveda.py")
    config.model.backbone.pretrained = False
    assert MODELS.build(config.model).window_size.tolist() == [512, 512]
