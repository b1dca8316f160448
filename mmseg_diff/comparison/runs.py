"""Training and testing one seed of one config, in a subprocess."""

import re
import subprocess
import sys
from pathlib import Path

from mmseg_diff.comparison.configs import ComparedConfig
from mmseg_diff.config_values import format_literal
from mmseg_diff.engine.work_directory import TEST_METRICS_NAME
from mmseg_diff.errors import InputError
from mmseg_diff.files import write_file_atomically
from mmseg_diff.geo.raster.sources import compute_fingerprint
from mmseg_diff.models.pretrained import list_weight_sources


def _serialise_config(compared_config: ComparedConfig, seed: int) -> str:
    """Return the merged config as text, so that editing the original cannot change a run."""
    settings = compared_config.cfg.to_dict()
    settings.pop("work_dir", None)
    settings["randomness"] = {**settings.get("randomness", {}), "seed": seed}
    if settings["train_cfg"].get("val_interval", 0) >= settings["train_cfg"]["max_iters"]:
        settings.update(val_dataloader=None, val_cfg=None, val_evaluator=None)  # The test follows.
    return "".join(f"{key} = {format_literal(settings[key])}\n" for key in sorted(settings))


def get_run_directory(output_directory: Path, compared_config: ComparedConfig, seed: int) -> Path:
    """Return a path with a digest of the config and its files, so any change starts a new run."""
    train_data, teacher = compared_config.train_data, compared_config.cfg.get("teacher") or {}
    scenes = [*train_data.scenes, *train_data.unlabelled_scenes, *compared_config.test_data.scenes]
    files = [path for scene in scenes for path in (scene.image, scene.dsm, scene.label)]
    files += [
        compared_config.cfg.get("load_from"),
        teacher.get("checkpoint"),
        *map(Path, list_weight_sources(compared_config.cfg.model)),
    ]
    digest = compute_fingerprint(_serialise_config(compared_config, 0), files)
    existing_directory = next(
        (output_directory / "runs").glob(f"*-{digest}"), None
    )  # It may have had another name.
    name = re.sub(r"[^\w.-]", "_", compared_config.name)
    return (existing_directory or output_directory / "runs" / f"{name}-{digest}") / f"seed{seed}"


def is_finished(run_directory: Path) -> bool:
    return all((run_directory / name).exists() for name in ("finished", "model.pth", "predictions"))


def has_checkpoint(run_directory: Path) -> bool:
    """Return whether the run can resume without its pretrained weights."""
    return any(run_directory.glob("*.pth"))


def complete_run(run_directory: Path, compared_config: ComparedConfig, seed: int) -> None:
    """Train unless ``model.pth`` exists, and then test. Interrupted training resumes."""
    config_path, model_path = run_directory / "config.py", run_directory / "model.pth"
    with write_file_atomically(config_path) as temporary_path:
        temporary_path.write_text(_serialise_config(compared_config, seed), encoding="utf-8")
    if not model_path.exists():
        _run_command(
            run_directory,
            "train",
            config_path,
            *["--resume"] * any(run_directory.glob("iter_*.pth")),
        )
    _run_command(
        run_directory,
        "test",
        config_path,
        model_path,
        "--out",
        run_directory / "predictions",
        "--overwrite",
    )
    (run_directory / TEST_METRICS_NAME).replace(run_directory / "metrics.json")
    (run_directory / "finished").touch()


def _run_command(run_directory: Path, *arguments: str | Path) -> None:
    command = [sys.executable, "-m", "mmseg_diff", *arguments, "--work-dir", run_directory]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as process:
        try:
            error_text = process.communicate()[1]
        finally:
            process.terminate()  # If this process is interrupted, the child saves and exits.
            process.wait()
    if process.returncode:
        (run_directory / "error.log").write_text(error_text, encoding="utf-8")
        cause = error_text.strip().rpartition("\n")[2].removeprefix("mmseg-diff: error: ")
        raise InputError(
            f"{cause or f'exit status {process.returncode}'} (see {run_directory / 'error.log'})"
        )
