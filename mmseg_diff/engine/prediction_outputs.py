"""The guard on the files that validation and testing write for each scene."""

from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.runner import Runner

from mmseg_diff.datasets.base import SceneDataset
from mmseg_diff.errors import FileError
from mmseg_diff.files import check_outputs
from mmseg_diff.geo.survey.listing import list_files
from mmseg_diff.geo.writers.pictures import is_own_picture


def get_picture_directory(cfg: Config) -> str | None:
    """Return ``--show-dir``. mmseg's tool gives it to the visualiser, which writes there too."""
    return cfg.get("show_dir") or (cfg.get("visualizer") or {}).get("save_dir")


def check_prediction_outputs(runner: Runner, dataset: Any, evaluator: Any) -> None:
    """Raise if a prediction or its picture would replace a file that no test wrote as such."""
    requests = [(getattr(metric, "output_dir", None), "map") for metric in evaluator.metrics]
    requests.append((get_picture_directory(runner.cfg), "picture"))
    outputs = [
        (Path(directory, f"{scene.name}.png"), kind)
        for directory, kind in requests
        if directory and isinstance(dataset, SceneDataset)
        for scene in dataset.scenes
    ]
    if not outputs:
        return
    inputs, root = dataset.list_input_files(), dataset.data_root.resolve()
    input_directories = {path.parent for path in inputs if root in path.parents[1:]}
    for directory in {path.parent.resolve() for path, _ in outputs}:
        holds_other_split = directory.is_relative_to(root) and any(
            not is_own_picture(path, "") for path in list_files(directory).values()
        )
        if holds_other_split or not input_directories.isdisjoint([directory, *directory.parents]):
            raise FileError(
                directory, "holds input data, or is below it. Choose another directory."
            )
    kinds, overwrite = dict(outputs), runner.cfg.get("overwrite", False)
    paths = [path for path, _ in outputs]
    check_outputs(paths, inputs, overwrite, lambda path: is_own_picture(path, kinds[path]))
