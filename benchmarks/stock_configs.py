"""Train, checkpoint and predict with one config of each family of mmseg's configs.

    python benchmarks/stock_configs.py [FAMILY_OR_CONFIG_NAME ...]

Each model gets a synthetic RGB scene with height, and one optimiser step on two 64 px crops. The
backbone loads a generated RGB checkpoint if its config names pretrained weights, so no network is
needed. Exits with status 1 if a config fails in any way other than being refused by ``init``.
"""

import argparse
import io
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from mmseg.registry import MODELS

from mmseg_diff import apis
from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.config_values import format_literal
from mmseg_diff.datasets.town import write_town
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.errors import InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.models.part_inputs import configure_backbone
from mmseg_diff.models.pretrained import list_weight_sources
from mmseg_diff.zoo import list_builtin_configs

#: Configs whose backbone, head or optimiser differs from their family's first.
EXTRA_CONFIGS = (
    "bisenetv1_r18-d32-in1k-pre_4xb4-160k_cityscapes-1024x1024",
    "icnet_r18-d8-in1k-pre_4xb2-80k_cityscapes-832x832",
    "stdc1_in1k-pre_4xb12-80k_cityscapes-512x1024",
    "fcn_r101-d8_4xb2-amp-80k_cityscapes-512x1024",
    "pspnet_r50-d8-rsb_4xb2-adamw-80k_cityscapes-512x1024",
    "twins_svt-s_fpn_fpnhead_8xb4-80k_ade20k-512x512",
    "knet-s3_swin-t_upernet_8xb2-adamw-80k_ade20k-512x512",
    "unet-s5-d16_fcn_4xb4-ce-1.0-dice-3.0-40k_drive-64x64",
)
_SMALL_MARKERS = ("r18", "r50", "tiny", "-t_", "-s_", "_s12", "b0", "hr18s", "deit-s", "base")


def select_configs(names: list[str]) -> list[str]:
    """Replace each family in ``names`` with one of its smallest configs. The default is all."""
    families: dict[str, list[str]] = {}
    for name, path in list_builtin_configs().items():
        families.setdefault(path.parent.name, []).append(name)

    def get_size_rank(name: str) -> int:
        return next((i for i, marker in enumerate(_SMALL_MARKERS) if marker in name), 99)

    names = names or [*families, *EXTRA_CONFIGS]
    return [min(families.get(name, [name]), key=get_size_rank) for name in names]


def substitute_weights(config: Path) -> dict[str, torch.Tensor]:
    """Point ``config`` at a generated RGB checkpoint, and return the backbone's RGB kernels."""
    model = load_config(config).model
    if not (sources := list_weight_sources(model)):
        return {}
    rgb_bands = Bands(mean=(0.0,) * 3, std=(1.0,) * 3)
    backbone = MODELS.build(
        configure_backbone({**model.backbone, "pretrained": False}, rgb_bands, 3)
    )
    inner = getattr(backbone, "context_path", backbone)
    weights = getattr(inner, "backbone", inner).state_dict()
    prefix = (model.backbone.get("init_cfg") or {}).get("prefix", "")
    prefix = prefix and f"{prefix.rstrip('.')}."
    path = config.with_name("pretrained.pth")
    torch.save({"state_dict": {prefix + key: value for key, value in weights.items()}}, path)
    if model.backbone.type == "PIDNet":  # Its loader takes only a bare state dict.
        torch.save(weights, path)
    text = config.read_text().replace(
        format_literal(sources[0], 1000), format_literal(str(path), 1000)
    )
    config.write_text(text)
    return {key: value for key, value in weights.items() if value.ndim == 4 and value.shape[1] == 3}


def run_config(name: str, data_directory: Path, directory: Path) -> str:
    try:
        config = apis.init(data_directory, directory / "config.py", name, iters=1, batch_size=2)
    except InputError as error:
        return f"refused: {error}"
    rgb_kernels = substitute_weights(config)
    # With lr=0 the stem stays as loaded, and a non-finite gradient still corrupts the weights.
    options = {"train_dataloader.dataset.window_size": 64, "optim_wrapper.optimizer.lr": 0.0}
    options |= dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator"))
    options["default_hooks.checkpoint"] = None
    checkpoint = apis.train(config, directory / "run", cfg_options=options)
    trained_weights = read_checkpoint(checkpoint)["state_dict"]
    for key, kernel in rgb_kernels.items():
        (stem,) = (
            weight
            for name_in_model, weight in trained_weights.items()
            if name_in_model.endswith(f"backbone.{key}")
        )
        expected = torch.cat([kernel, torch.zeros_like(kernel[:, :1])], 1)
        torch.testing.assert_close(stem, expected, atol=0, rtol=0)
    apis.predict(checkpoint, data_directory / "val", directory / "maps")
    return "ok, stem widened" if rgb_kernels else "ok"


def silence_output() -> None:
    sys.stdout = io.StringIO()
    warnings.simplefilter("ignore")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAMILY_OR_CONFIG_NAME")
    failure_count = 0
    with tempfile.TemporaryDirectory() as root:
        write_town(data_directory := Path(root, "data"), size=64, train=3, val=1)
        for name in select_configs(parser.parse_args().names):
            start = time.perf_counter()
            # One process for each config, because mmengine's singletons keep every model alive.
            with (
                tempfile.TemporaryDirectory() as directory,
                ProcessPoolExecutor(1, get_context("fork"), silence_output) as executor,
            ):
                try:
                    job = executor.submit(run_config, name, data_directory, Path(directory))
                    result = job.result()
                except Exception as error:
                    result = f"FAILED\n{error.__cause__ or error}"
                    failure_count += 1
            print(f"{name} ({time.perf_counter() - start:.0f} s): {result}", flush=True)
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
