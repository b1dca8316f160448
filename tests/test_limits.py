"""Input that exceeds a limit is rejected before much memory is allocated."""

import json
import shutil
import sys

import pytest
import rasterio
from helpers import GRID, run_checked_command

# One process makes all the calls, with 1 GB more address space than its imports took.
MEMORY_LIMITED_SCRIPT = """
import json, resource, sys
from mmseg_diff import apis
from mmseg_diff.errors import InputError

jobs = {name: (getattr(apis, job), rest) for name, (job, *rest) in json.loads(sys.argv[1]).items()}
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
errors = {}
for name, (job, (arguments, options)) in jobs.items():
    try:
        job(*arguments, **options)
    except InputError as error:
        errors[name] = str(error)
print(json.dumps(errors))
"""
EXPECTED_MESSAGES = {
    "side": "wide.tif has 3 bands of 1000001 x 512 px",
    "bands": "deep.tif has 513 bands",
    "scene": "has 1,600,000,000 px to score",
    "table": "lists 251 classes",
    "classes": "num_classes is 1000000000",
    "window": "window_size is 100000 x 100000",
    "test window": "crop_size is 100000 x 100000",
    "export window": "window is 100000 x 100000",
    "steps": "num_steps is 1000000000",
}


def write_sparse_raster(path, width, height, count=3):
    shape = dict(width=width, height=height, count=count, dtype="uint8")
    rasterio.open(path, "w", **shape, **GRID, tiled=True, sparse_ok=True).close()
    return path


@pytest.fixture(scope="module")
def errors(training_artifacts, tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    data = shutil.copytree(training_artifacts.data, root / "data")
    for kind, count in (("images", 3), ("labels", 1), ("dsm", 1)):
        write_sparse_raster(data / "val" / kind / "vast.tif", 40_000, 40_000, count)
    (root / "many.csv").write_text("value,name\n" + "".join(f"{i},c{i}\n" for i in range(251)))

    def build_train_call(key, value):
        return "train", [training_artifacts.config, root / "run"], {"cfg_options": {key: value}}

    def build_predict_call(image, **options):
        return "predict", [training_artifacts.model, image, root / "maps"], options

    jobs = {
        "side": build_predict_call(write_sparse_raster(root / "wide.tif", 1_000_001, 512)),
        "bands": build_predict_call(write_sparse_raster(root / "deep.tif", 4096, 4096, 513)),
        "scene": build_train_call("val_dataloader.dataset.data_root", data),
        "table": ("init", [training_artifacts.data, root / "c.py"], {"classes": root / "many.csv"}),
        "classes": build_train_call("model.decode_head.num_classes", 10**9),
        "window": build_train_call("train_dataloader.dataset.window_size", 10**5),
        "test window": build_train_call("model.test_cfg.crop_size", 10**5),
        "export window": (
            "export",
            [training_artifacts.model, root / "a.onnx"],
            {"window_size": 10**5},
        ),
        "steps": build_predict_call(training_artifacts.data / "val", steps=10**9),
    }
    output = run_checked_command(
        sys.executable, "-c", MEMORY_LIMITED_SCRIPT, json.dumps(jobs, default=str)
    )
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("limit", EXPECTED_MESSAGES)
def test_error_names_the_value_that_exceeds_the_limit(errors, limit):
    assert EXPECTED_MESSAGES[limit] in errors[limit]
