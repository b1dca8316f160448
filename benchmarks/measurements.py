"""The single measurements that ``speed.py`` runs, each in a subprocess."""

import time
from itertools import count
from pathlib import Path

import rasterio
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from mmengine.structures import PixelData
from mmseg.registry import DATASETS, MODELS
from mmseg.structures import SegDataSample

from mmseg_diff import apis, config_path
from mmseg_diff.comparison import cost
from mmseg_diff.engine import SceneRunner, model_file
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.tuning.compilation import compile_for_shapes, compile_for_training
from mmseg_diff.models.tuning.precision import autocast
from mmseg_diff.process import tune_allocator
from mmseg_diff.zoo import MODEL_BASES

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
TRAINING_BATCH_SIZE = 32 if HAS_GPU else 4


def wait_for_idle_machine():
    """Called after a measurement's warm-up. ``gpu.py`` replaces it, to warm up several at once."""


def measure_call_rate(function, duration=3):
    for _ in range(3 * HAS_GPU):  # Compilation and CUDA graph capture take up to three calls.
        function()
    wait_for_idle_machine()
    return cost.measure_call_rate(function, duration)


def time_call(function):
    synchronise = torch.cuda.synchronize if HAS_GPU else int
    synchronise()
    start = time.perf_counter()
    function()
    synchronise()
    return time.perf_counter() - start


def load_model_config(name, options=None):
    """Return the config of model ``name`` with Vaihingen's bands and classes."""
    init_default_scope("mmseg")
    cfg = Config.fromfile(config_path(MODEL_BASES[name]))
    bands = Config.fromfile(config_path("_base_/datasets/vaihingen.py")).bands
    cfg.merge_from_dict({"model.bands": bands, "model.decode_head.num_classes": 6})
    cfg.merge_from_dict({f"model.{key}": value for key, value in (options or {}).items()})
    return cfg


def build_model(name, options=None):
    model = load_model_config(name, options).model
    if model.get("tuned", True):
        tune_allocator()
    torch.backends.cudnn.benchmark = True  # As env_cfg does for training.
    MMLogger.get_current_instance().setLevel("ERROR")
    return MODELS.build(model).to(DEVICE).eval()


def make_random_tiles(tile_count):
    return 255 * torch.rand(tile_count, 4, 256, 256, device=DEVICE)


def measure_inference_rate(name, options=None, is_long_job=False, duration=5):
    predictor = WindowPredictor(build_model(name, {"test_cfg.crop_size": 256} | (options or {})))
    compile_for_shapes(predictor, [(6000, 6000)] * 10_000 if is_long_job else [])
    batch = make_random_tiles(predictor.get_batch_size((256, 256)))
    return len(batch) * measure_call_rate(lambda: predictor(batch), duration)


def measure_training_rate(name, options=None, batch_size=TRAINING_BATCH_SIZE):
    """Return the tiles per second of ``train_step`` alone, compiled as for a long run."""
    model = build_model(name, options)
    compile_for_training(model, 10**7)
    model.train()
    optimiser = build_optim_wrapper(model, load_model_config(name).optim_wrapper)
    labels = [
        PixelData(data=torch.randint(6, (1, 256, 256), device=DEVICE)) for _ in range(batch_size)
    ]
    data = dict(
        inputs=make_random_tiles(batch_size),
        data_samples=[SegDataSample(gt_sem_seg=label) for label in labels],
    )
    return batch_size * measure_call_rate(
        lambda: model.train_step(data, optimiser), 2 if HAS_GPU else 5
    )


class IterationTimer(Hook):
    """Times each iteration from the end of the last, and then the bare step on the last batch."""

    def __init__(self):
        self.end_times = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.end_times.append(time.perf_counter())  # The runner has already waited for the loss.
        self.batch = data_batch

    def after_train(self, runner):
        end_times = self.end_times[
            len(self.end_times) // 5 : -1
        ]  # The last iteration saves the model.
        self.runner_rate = (len(end_times) - 1) / (end_times[-1] - end_times[0])
        step = runner.model.train_step
        self.step_rate = measure_call_rate(
            lambda: step(self.batch, runner.optim_wrapper), 2 if HAS_GPU else 8
        )


def measure_runner_efficiency(root):
    options = {"train_cfg.max_iters": 300 if HAS_GPU else 30, "model.backbone.pretrained": False}
    options |= {"train_dataloader.batch_size": TRAINING_BATCH_SIZE, "work_dir": str(root / "run")}
    cfg = load_config(root / "config.py", options)
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    runner = SceneRunner.from_cfg(cfg)
    runner.register_hook(timer := IterationTimer())
    wait_for_idle_machine()
    runner.train()
    return timer.runner_rate / timer.step_rate


def measure_pkd_cost(batch_size, side):
    """Return the seconds and, on a GPU, the bytes of a forward and a backward pass."""
    tune_allocator()
    loss = MODELS.build(dict(type="PKDLoss"))
    if HAS_GPU:  # As in a long training run.
        loss.compile(dynamic=False)
    logits = torch.randn(batch_size, 6, side, side, device=DEVICE, requires_grad=True)
    labels = torch.randint(6, (batch_size, side, side), device=DEVICE)
    loss(logits, labels).backward()
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()  # Inductor's autotuning allocates more.
    rate = measure_call_rate(lambda: loss(logits, labels).backward(), 1)
    return 1 / rate, torch.cuda.max_memory_allocated() if HAS_GPU else None


def measure_lulc_durations():
    """Return the seconds for one tile, and the seconds of its K-means and ACM."""
    model, calls = build_model("lulc-segnet"), []
    model.backbone.acm.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    predictor = WindowPredictor(model)
    tile_seconds = min(time_call(lambda: predictor(make_random_tiles(1))) for _ in range(2))
    with torch.no_grad(), autocast(model.device, True):
        return tile_seconds, time_call(lambda: model.backbone.acm(*calls[0]))


def measure_crop_rate(root, augmented):
    """Return crops per second, with height and label, on one thread as in a data worker."""
    torch.set_num_threads(1)
    settings = dict(load_config(root / "config.py").train_dataloader.dataset, split="test")
    dataset = DATASETS.build(settings | ({} if augmented else {"pipeline": (), "mosaic": False}))
    indices = count()
    return 500 * measure_call_rate(lambda: [dataset[next(indices)] and None for _ in range(500)])


def measure_mapping_cost(root):
    """Return the total seconds, the seconds of the model alone, and the peak RSS in bytes."""
    path, predict = root / "model.pth", apis.predict
    tune_allocator()
    predictor = WindowPredictor(model_file.load_model(path, DEVICE).segmentor)
    with rasterio.open(root / "data/test/images/0.tif") as file:
        grid = predictor.build_grid(file.shape)
    batch = torch.rand(predictor.get_batch_size(grid.window), 4, *grid.window, device=DEVICE)
    rate_before = measure_call_rate(lambda: predictor(batch), 2)
    total_seconds = time_call(lambda: predict(path, root / "data/test/images", root / "maps"))
    rate_after = measure_call_rate(lambda: predictor(batch), 2)
    model_seconds = len(grid) / len(batch) / ((rate_before + rate_after) / 2)
    status = Path("/proc/self/status").read_text()
    return total_seconds, model_seconds, 1024 * int(status.split("VmHWM:")[1].split()[0])
