"""Training, scoring and mapping on a synthetic town, without network access."""

import logging
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mmseg_diff.apis.configuring import init
from mmseg_diff.apis.correcting import MapSession
from mmseg_diff.apis.mapping import predict
from mmseg_diff.apis.running import train
from mmseg_diff.comparison.configs import ComparedConfig
from mmseg_diff.datasets.town import write_town
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.errors import FileError
from mmseg_diff.evaluation.clicks import simulate_clicks
from mmseg_diff.files import Manifest, PathLike, check_outputs
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.layout import list_split_scenes
from mmseg_diff.geo.writers import pictures
from mmseg_diff.geo.writers.pictures import Panels
from mmseg_diff.mapping.model_setup import load_trained_model
from mmseg_diff.report.page import REPORT_FILE_NAMES, write_report

logger = logging.getLogger(__name__)

_MANIFEST_NAME = ".demo"
_CLICK_COUNT = 8
_CONFIG_OVERRIDES = """
# The demo trains from scratch, on small windows.
model["backbone"] = dict(pretrained=False)
train_dataloader["dataset"] = dict(data, window_size=128)
default_hooks = dict(logger=dict(interval=25))
"""


def demo(out: PathLike = "demo", iters: int = 300, overwrite: bool = False) -> Path:
    """Generate a town, train PKDiff-Fast, score it, map a scene, and return the report's path.

    Args:
        overwrite: Replace the files of an earlier demo in ``out`` even if they were edited.
    """
    output_directory = Path(out)
    if any(output_directory.glob("*")) and not (output_directory / _MANIFEST_NAME).exists():
        raise FileError(output_directory, "holds other files. Give --out a new or empty directory.")
    manifest = Manifest(output_directory, _MANIFEST_NAME)
    check_outputs(_list_demo_files(output_directory), [], overwrite, manifest.is_own_file)
    manifest.record_files(_list_demo_files(output_directory))
    try:
        _run_demo(output_directory, iters)
    finally:
        manifest.record_files(_list_demo_files(output_directory))
    return output_directory / "report.html"


def _list_demo_files(directory: Path) -> list[Path]:
    """Return the files that a demo replaces. Training moves its earlier results aside instead."""
    patterns = ["config.py", "map.tif", "predictions/district*.png"]
    patterns += ["data/classes.csv", "data/*/*/district*.tif"]
    return [path for name in (*patterns, *REPORT_FILE_NAMES) for path in directory.glob(name)]


def _run_demo(output_directory: Path, iters: int) -> None:
    config_path, data_directory = output_directory / "config.py", output_directory / "data"
    logger.info("[1/4] Generating a town in %s", data_directory)
    write_town(data_directory)
    init(data_directory, config_path, iters=iters, batch_size=8, overwrite=True)
    with config_path.open("a", encoding="utf-8") as file:
        file.write(_CONFIG_OVERRIDES)
    logger.info("[2/4] Training and scoring")
    model_path = train(
        config_path,
        output_directory,
        cfg_options={
            "val_evaluator.output_dir": str(output_directory / "predictions"),
            "overwrite": True,
        },
    )
    logger.info("[3/4] Mapping a held-out scene")
    scene = list_split_scenes(data_directory, "val")[0]
    predict(model_path, scene.image, output_directory / "map.tif", overwrite=True)
    logger.info("[4/4] Writing the report")
    write_report(
        output_directory,
        [ComparedConfig("PKDiff-Fast", load_config(config_path), [output_directory])],
        subject="a synthetic town",
        extra_rows={"A map, before and after corrections": _draw_corrections(model_path, scene)},
    )


def _draw_corrections(model_path: Path, scene: Scene) -> Panels:
    """Click on the largest errors of a map, as its labels show them."""
    model = load_trained_model(model_path)
    inputs = model.inputs
    assert inputs.legend is not None
    reader, palette = SceneReader(scene, inputs.bands, inputs.legend), inputs.legend.palette
    ground_truth = reader.labels.read(reader.region)
    image = Image.fromarray(pictures.render_image(reader.image.read(reader.region)))
    with MapSession(model, scene.image) as session:
        maps = {"before": session.read()}
        clicks = simulate_clicks(maps["before"], ground_truth, _CLICK_COUNT)
        for row, column, index in clicks:
            session.correct(session.transform * (column + 0.5, row + 0.5), session.classes[index])
            ImageDraw.Draw(image).circle((column, row), 5, tuple(palette[index]), "white", 2)
        maps["after"] = session.read()
    panels = [(f"image, with {len(clicks)} simulated clicks", np.array(image))]
    for name, classes in maps.items():
        errors = pictures.render_errors(classes, ground_truth, palette)
        panels.append((name, pictures.render_classes(classes, palette)))
        panels.append((f"{name}: {np.mean(classes != ground_truth):.1%} wrong", errors))
    return panels
