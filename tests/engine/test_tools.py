"""Our scripts on several ranks, and mmseg's own tools on what they train."""

import json
import os
import runpy
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import (
    REPO,
    SMALL_DDPM,
    SMALL_WNET,
    format_options,
    get_mmseg_tool_path,
    read_raster,
    read_weights,
    run_checked_command,
    run_command,
    write_vaihingen,
)

from mmseg_diff import apis
from mmseg_diff.apis import clustering
from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.models.layers.kmeans import compute_gap_statistic

DIST_TRAIN, DIST_TEST = REPO / "tools/dist_train.sh", REPO / "tools/dist_test.sh"
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": ""}  # For comparisons that allow no rounding differences.
SHORT_RUN = {
    "train_cfg.max_iters": 2,
    "train_dataloader.batch_size": 2,
    "train_dataloader.dataset.window_size": 32,
}
RANK_WEIGHTS_HOOK_SOURCE = """
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

@HOOKS.register_module()
class SaveRankWeights(Hook):
    def after_train(self, runner):
        assert not runner.model.broadcast_buffers
        torch.save(runner.model.module.state_dict(), f"{runner.work_dir}/rank{runner.rank}.pth")
"""


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def run_script_on_cpu(script, *arguments):
    """Start a new process, which takes seconds, only if there is a GPU to hide from the script."""
    if torch.cuda.is_available():
        run_checked_command(sys.executable, script, *arguments, **CPU_ONLY)
        return
    with patch("sys.argv", [str(part) for part in (script, *arguments)]), patch.dict(os.environ):
        runpy.run_path(str(script), run_name="__main__")


def compute_gaps_with_peak_at_two(*arguments):
    """An untrained DDPM has no known best K, so add a peak to its real gap statistic."""
    gaps, errors = compute_gap_statistic(*arguments)
    return gaps + torch.tensor([0, 100, 0]), errors


def test_the_paper_config_on_four_ranks_and_in_mmsegs_tools(tmp_path, monkeypatch):
    from mmseg.apis import inference_model, init_model

    write_vaihingen(tmp_path / "data/vaihingen")
    monkeypatch.setenv("MMSEG_DIFF_DATA_ROOT", str(tmp_path / "data"))
    config, model = REPO / "configs/pkdiff/vaihingen.py", tmp_path / "work_dirs/vaihingen/model.pth"
    model_options = {**SMALL_WNET, "model.test_cfg.crop_size": 96, "model.decode_head.num_steps": 1}
    run_checked_command(
        DIST_TRAIN, config, 4, *format_options(SHORT_RUN | model_options), cwd=tmp_path
    )
    metrics = read_metrics(model.parent)
    assert (metrics["split"], metrics["labels"], len(metrics["classes"])) == (
        "pkdiff test",
        "eroded",
        5,
    )
    assert np.sum(metrics["confusion"]) == 4 * 56 * 80

    extra_arguments = ["--tta", "--out", "maps", "--show-dir", "pictures", "--work-dir", "stock"]
    run_checked_command(
        sys.executable,
        get_mmseg_tool_path("test.py"),
        config,
        model,
        *extra_arguments,
        *format_options(model_options),
        cwd=tmp_path,
    )
    assert np.sum(read_metrics(tmp_path / "stock")["confusion"]) == 4 * 56 * 80
    assert read_raster(tmp_path / "maps/top_mosaic_09cm_area5.png").shape == (1, 64, 80)
    assert len(list((tmp_path / "pictures").glob("*.png"))) == 8
    assert len(list((tmp_path / "pictures").glob("*_denoising.png"))) == 4

    segmentor = init_model(str(config), str(model), "cpu", model_options)
    result = inference_model(segmentor, np.full((40, 50, 4), 100, np.float32))
    assert result.seg_logits.shape == (40, 50) and segmentor.dataset_meta["classes"][4] == "car"


def test_two_ranks_equal_one_process(tmp_path, training_artifacts):
    (tmp_path / "rank_weights.py").write_text(RANK_WEIGHTS_HOOK_SOURCE)
    config = apis.init(training_artifacts.data, tmp_path / "c.py", "pkdiff")
    config.write_text(config.read_text() + "val_cfg = val_dataloader = val_evaluator = None\n")
    # Plain SGD, since Adam turns the rounding of a zero gradient into a whole step.
    config.write_text(
        config.read_text()
        + 'optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.1, fused=None))\n'
    )
    options = SHORT_RUN | SMALL_WNET | {"model.tuned": False, "model.decode_head.loss_decode": []}
    hooks = {"default_hooks.ranks.type": "SaveRankWeights"}
    two_rank_config = tmp_path / "two.py"
    two_rank_config.write_text('_base_ = "c.py"\ncustom_imports = dict(imports=["rank_weights"])')
    run_checked_command(
        DIST_TRAIN,
        two_rank_config,
        2,
        "--work-dir",
        tmp_path / "two",
        *format_options(options | hooks),
        PYTHONPATH=f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}",
        **CPU_ONLY,
    )
    single_process_model = tmp_path / "one/model.pth"
    arguments = [
        "--work-dir",
        single_process_model.parent,
        *format_options(options | {"train_dataloader.batch_size": 4}),
    ]
    run_script_on_cpu(REPO / "tools/train.py", config, *arguments)
    first, second = (torch.load(tmp_path / f"two/rank{rank}.pth", "cpu") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    expected = read_weights(single_process_model)
    torch.testing.assert_close(first, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["rndiff", "pmsdiff", "lulc-segnet", "pkdiff-fast"])
def test_each_family_trains_on_two_ranks_and_mmseg_scores_it(
    tmp_path, training_artifacts, family, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config, model_options = (
        apis.init(training_artifacts.data, "c.py", family),
        SMALL_WNET | {"model.test_cfg.crop_size": 160, "model.decode_head.num_steps": 1},
    )
    if family == "pkdiff-fast":
        config, model_options = training_artifacts.config, {}
    if family == "lulc-segnet":
        model_options = {f"model.backbone.ddpm.{key}": value for key, value in SMALL_DDPM.items()}
        model_options |= {
            "model.backbone.cnn.model_name": "resnet10t",
            "model.test_cfg.crop_size": 160,
        }
        with pytest.raises(ValueError, match=r"Run: mmseg-diff train \S+c_ddpm\.py"):
            apis.train(config, cfg_options=SHORT_RUN | model_options)
        ddpm_options = {f"model.ddpm.{key}": value for key, value in SMALL_DDPM.items()}
        run_checked_command(DIST_TRAIN, "c_ddpm.py", 2, *format_options(SHORT_RUN | ddpm_options))
        grid_path = next(tmp_path.glob("work_dirs/c_ddpm/*/vis_data/vis_image/*.png"))
        assert read_raster(grid_path).shape == (3, 96, 96)
        monkeypatch.setattr(clustering, "compute_gap_statistic", compute_gaps_with_peak_at_two)
        arguments = "c_ddpm.py", "work_dirs/c_ddpm/model.pth", "k", 3, 2, SHORT_RUN | ddpm_options
        assert apis.choose_k(*arguments) == 2
        assert {path.name for path in tmp_path.glob("k/*")} == {"gap.png", "clusters.png"}
    run_checked_command(
        DIST_TRAIN,
        config,
        2,
        "--work-dir",
        "run",
        *format_options(SHORT_RUN | model_options),
        **CPU_ONLY,
    )
    run_script_on_cpu(
        get_mmseg_tool_path("test.py"), config, "run/model.pth", "--work-dir", "stock"
    )
    assert (
        read_metrics(tmp_path / "stock")["confusion"] == read_metrics(tmp_path / "run")["confusion"]
    )
    if family == "lulc-segnet":
        first, second = (
            read_checkpoint(f"{run}/model.pth")["state_dict"] for run in ("work_dirs/c_ddpm", "run")
        )
        torch.testing.assert_close(
            dict(first), {key: second[f"backbone.{key}"] for key in first}, atol=0, rtol=0
        )


def test_scores_do_not_depend_on_rank_count_or_batch_size(tmp_path, training_artifacts, device):
    options = {"test_dataloader.batch_size": 2, "model.test_cfg.batch_size": 5}
    arguments = ["--work-dir", tmp_path, *format_options(options)]
    run_checked_command(
        DIST_TEST, training_artifacts.config, training_artifacts.model, 2, *arguments, cwd=tmp_path
    )
    actual, expected = (
        np.array(read_metrics(directory)["confusion"])
        for directory in (tmp_path, training_artifacts.model.parent)
    )
    assert not (tmp_path / ".dist_test").exists()  # Nodes need share no current directory.
    tolerance = 0.002 if device == "cpu" else 0.01
    assert (
        actual.sum() == 3 * 160 * 160 and np.abs(actual - expected).sum() < tolerance * actual.sum()
    )


def test_an_error_on_every_rank_is_printed_once(tmp_path):
    result = run_command(
        DIST_TRAIN,
        REPO / "configs/pkdiff/vaihingen.py",
        2,
        cwd=tmp_path,
        MMSEG_DIFF_DATA_ROOT="nowhere",
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.count("nowhere/vaihingen does not exist") == 1


def test_the_slurm_script_starts_a_job(tmp_path, training_artifacts):
    """A fake srun runs one task, with the variables that Slurm sets."""
    srun = tmp_path / "srun"
    srun.write_text(
        '#!/bin/bash\necho "$@"\nSLURM_PROCID=0 SLURM_NTASKS=1 SLURM_LOCALID=0 SLURM_NODELIST=a '
        'exec "${@:10}"\n'
    )
    srun.chmod(0o755)
    command = [
        REPO / "tools/slurm_train.sh",
        "gpu",
        "job",
        training_artifacts.config,
        "--work-dir",
        tmp_path / "a b",
    ]
    variables = dict(
        PATH=f"{tmp_path}:/usr/bin:/bin", MASTER_ADDR="127.0.0.1", GPUS=1, SRUN_ARGS="--time=5"
    )
    output = run_checked_command(*command, *format_options(SHORT_RUN), **variables)
    assert "-p gpu --job-name=job --gres=gpu:4 --ntasks=1" in output
    assert read_checkpoint(tmp_path / "a b/model.pth")["meta"]["iter"] == 2
    metrics = read_metrics(tmp_path / "a b")
    confusion = np.array(metrics["confusion"])
    unions = confusion.sum(0) + confusion.sum(1) - confusion.diagonal()
    assert confusion.sum() == 3 * 160 * 160
    assert metrics["mIoU"] == pytest.approx(100 * np.mean(confusion.diagonal() / unions), abs=0.01)

    srun.write_text('#!/bin/bash\necho "$@"\n')
    allocation = dict(SLURM_JOB_NUM_NODES=3, SLURM_GPUS_ON_NODE=2, SLURM_CPUS_ON_NODE=12)
    output = run_checked_command(*command, PATH=variables["PATH"], **allocation)
    assert "--gres=gpu:2 --ntasks=6 --ntasks-per-node=2 --cpus-per-task=6" in output
