"""Comparing several configs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmseg_diff.comparison.baselines import build_baseline_settings
from mmseg_diff.comparison.configs import ComparedConfig, get_distinct_names, require_same_protocol
from mmseg_diff.comparison.runs import complete_run, get_run_directory, has_checkpoint, is_finished
from mmseg_diff.comparison.weights import require_pretrained_weights
from mmseg_diff.datasets.base import is_scene_data
from mmseg_diff.engine.configuration import apply_overrides, load_config
from mmseg_diff.errors import AggregateError, InputError
from mmseg_diff.files import Manifest, PathLike, check_outputs
from mmseg_diff.report.page import REPORT_FILE_NAMES, write_report
from mmseg_diff.zoo import STOCK_SEGMENTORS, find_config, is_builtin_config, stock_model

logger = logging.getLogger(__name__)


@dataclass
class Comparison:
    """The report, its accuracy table with a header row, and one message for each failed run."""

    report: Path
    table: list[list[str]]
    failures: list[str]


def compare(
    configs: Sequence[PathLike],
    out: PathLike,
    seeds: int = 1,
    cfg_options: dict[str, Any] | None = None,
    overwrite: bool = False,
) -> Comparison:
    """Train the runs that ``out`` lacks, score all on the same pixels, and write a report.

    An mmseg config, given by path or name, trains its model with its optimiser on the data and
    budget of the first config that has scene data. Runs that fail are listed and left out. Seeds
    beyond ``seeds`` that an earlier call finished are included, so seed counts can differ.

    Args:
        overwrite: Replace report files in ``out`` that were edited, or that it did not write.
    """
    output_directory, paths = Path(out), [find_config(Path(config)) for config in configs]
    manifest = Manifest(output_directory, ".report")
    report_paths = [output_directory / name for name in REPORT_FILE_NAMES]
    check_outputs(report_paths, paths, overwrite, manifest.is_own_file)
    # Some of mmseg's configs import packages on loading. build_baseline_settings reports failures.
    loaded_configs = [Config() if is_builtin_config(path) else load_config(path) for path in paths]
    base_config = next(filter(_has_scene_data, loaded_configs), None)
    if base_config is None:
        raise InputError("No config has scene data. Add one written by mmseg-diff init.")
    compared_configs = []
    for name, path, cfg in zip(get_distinct_names(paths), paths, loaded_configs, strict=True):
        if not _has_scene_data(cfg):
            window_size = (cfg_options or {}).get(
                "train_dataloader.dataset.window_size",
                base_config.train_dataloader.dataset.window_size,
            )
            cfg = _merge_stock_model(base_config, build_baseline_settings(path, window_size))
            cfg.load_from = None
            hooks = cfg.get("custom_hooks") or []
            cfg.custom_hooks = [hook for hook in hooks if hook["type"] != "FineTuneHook"]
        elif cfg.model.type in STOCK_SEGMENTORS:
            cfg = _merge_stock_model(cfg, {"model": stock_model(path)})
        compared_configs.append(ComparedConfig(name, Config(cfg.to_dict())))
        apply_overrides(compared_configs[-1].cfg, cfg_options or {})
    require_same_protocol(compared_configs)
    require_pretrained_weights(
        [
            config
            for config in compared_configs
            if not all(
                has_checkpoint(get_run_directory(output_directory, config, seed))
                for seed in range(seeds)
            )
        ]
    )

    failures = []
    for seed in range(seeds):
        for config in compared_configs:
            run_directory = get_run_directory(output_directory, config, seed)
            status = "finished" if is_finished(run_directory) else "running"
            logger.info("%s, seed %d: %s", config.name, seed, status)
            try:
                if status == "running":
                    complete_run(run_directory, config, seed)
            except InputError as error:
                failures.append(f"{config.name}, seed {seed}, failed: {error}")
                logger.error(failures[-1])
    for config in compared_configs:
        run_directories = get_run_directory(output_directory, config, 0).parent.glob("seed*")
        config.runs = sorted(filter(is_finished, run_directories))
    if not any(config.runs for config in compared_configs):
        raise AggregateError("No run finished:", failures)
    table = write_report(
        output_directory, [config for config in compared_configs if config.runs], failures
    )
    manifest.record_files(report_paths)
    return Comparison(output_directory / "report.html", table, failures)


def _has_scene_data(cfg: Config) -> bool:
    return is_scene_data((cfg.get("test_dataloader") or {}).get("dataset") or {})


def _merge_stock_model(base_config: Config, baseline: dict[str, Any]) -> Config:
    """Override the top-level keys of ``base_config``, and keep its bands and classes."""
    settings = base_config.to_dict()
    cfg = Config({**settings, **baseline})
    cfg.model.bands = settings["test_dataloader"]["dataset"]["bands"]
    cfg.model.decode_head.num_classes = len(
        ComparedConfig("", base_config).test_data.metainfo["classes"]
    )
    if "custom_imports" in baseline:  # The base config's data set may need its imports too.
        imports = [*base_config.custom_imports.imports, *cfg.custom_imports.imports]
        cfg.custom_imports.imports = list(dict.fromkeys(imports))
    return cfg
