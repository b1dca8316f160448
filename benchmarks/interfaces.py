"""One job's duration in seconds through each interface. ``root`` is from ``write_project``."""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import mmseg
import rasterio
import torch
from measurements import DEVICE, time_call
from mmseg.apis import inference_model, init_model

from mmseg_diff import apis
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.process import tune_allocator

TEST_IMAGES = "data/test/images"
TOOLS = Path(__file__).parents[1] / "tools"
MMSEG_TOOLS = Path(mmseg.__file__).parent / ".mim/tools"


def list_images(root):
    return sorted(root.glob("data/test/images/*.tif"))


def time_command(*arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def read_scene_shape(root):
    with rasterio.open(list_images(root)[0]) as file:
        return file.shape


def time_model(root, forward=None, **settings):
    """Run as many blank windows as the job has, in full batches, with nothing read or written."""
    tune_allocator()
    segmentor = load_model(root / "model.pth", DEVICE).segmentor
    segmentor.test_cfg = replace(segmentor.test_cfg, **settings)
    predictor = WindowPredictor(segmentor)
    grid, forward = predictor.build_grid(read_scene_shape(root)), forward or predictor
    window_count = len(grid) * len(list_images(root))
    batch_size = min(predictor.get_batch_size(grid.window), window_count)
    batch = torch.zeros(batch_size, segmentor.bands.channels, *grid.window, device=DEVICE)
    forward(batch)
    return time_call(
        lambda: [
            forward(batch[: window_count - offset]) is None
            for offset in range(0, window_count, batch_size)
        ]
    )


def time_onnx(root):
    import onnxruntime

    side = min(*read_scene_shape(root), 256)
    session = onnxruntime.InferenceSession(apis.export(root / "model.pth", root / "a.onnx", side))
    return time_model(
        root, lambda batch: session.run(None, {"pixels": batch.cpu().numpy()}), crop_size=side
    )


def time_predict_function(root, images=TEST_IMAGES, **options):
    tune_allocator()
    predict, paths = apis.predict, (root / "model.pth", root / images, root / "maps")
    return time_call(lambda: predict(*paths, overwrite=True, **options))


def time_test_function(root):
    tune_allocator()
    test = apis.test
    return time_call(lambda: test(root / "config.py", root / "model.pth", root / "tested"))


def time_mmseg_inference(root):
    segmentor = init_model(str(root / "config.py"), str(root / "model.pth"), DEVICE)
    return time_call(
        lambda: [inference_model(segmentor, str(path)) is None for path in list_images(root)]
    )


def time_predict_command(root, images=TEST_IMAGES, **options):
    arguments = [root / "model.pth", root / images, "--out", root / "command", "--overwrite"]
    arguments += [f"--{name}={value}" for name, value in options.items()]
    return time_command("-m", "mmseg_diff", "predict", *arguments)


def time_script(path, root):
    return time_command(path, root / "config.py", root / "model.pth", "--work-dir", root / "tested")


def time_plugin_script(root):
    return time_script(TOOLS / "test.py", root)


def time_mmseg_script(root):
    return time_script(MMSEG_TOOLS / "test.py", root)


INTERFACES = {
    "model alone": time_model,
    "apis.predict": time_predict_function,
    "apis.test": time_test_function,
    "inference_model": time_mmseg_inference,
    "ONNX": time_onnx,
    "predict": time_predict_command,
    "tools/test.py": time_plugin_script,
    "mmseg's test.py": time_mmseg_script,
}
