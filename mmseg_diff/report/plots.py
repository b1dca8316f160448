"""A comparison's charts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from mmseg_diff.comparison.cost import ModelCost
from mmseg_diff.comparison.scoring import ConfigScores
from mmseg_diff.scoring.figures import draw_confusion, render_figure

# Dollar signs in names must not be parsed as mathtext.
_apply_style = rc_context(
    {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
)


def create_axes(width: float, height: float, **labels: Any) -> Any:
    return Figure((width, height), dpi=160, layout="constrained").add_subplot(**labels)


@_apply_style
def plot_accuracy_against_speed(
    ranking: Sequence[ConfigScores], costs: dict[str, ModelCost]
) -> np.ndarray:
    axes = create_axes(5.5, 3.6, xlabel="256 px tiles a second", ylabel="mIoU (one dot a seed)")
    ranking = [config_scores for config_scores in ranking if config_scores.config.name in costs]
    rates = [costs[config_scores.config.name].tiles_per_second for config_scores in ranking]
    lines = []
    for rate, config_scores in zip(rates, ranking, strict=True):
        scores = [seed["mIoU"] for seed in config_scores.seeds]
        lines += axes.plot([rate] * len(scores), scores, "o-")
    axes.set_ylim(top=min(axes.get_ylim()[1], 100))
    if rates and max(rates) > 30 * min(rates):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.set_xlim(0, 1.1 * max(rates, default=1))
    _add_legend(axes, lines, ranking)
    return render_figure(axes)


@_apply_style
def plot_learning_curves(ranking: Sequence[ConfigScores]) -> np.ndarray:
    axes = create_axes(5.5, 3.6, xlabel="iteration", ylabel="training loss, each model's own")
    lines = []
    for index, config_scores in enumerate(ranking):
        for run in config_scores.config.runs:
            losses = _read_losses(run)
            (line,) = axes.plot(list(losses), list(losses.values()), ".-", color=f"C{index}", ms=3)
        lines.append(line)
    if not any(len(line.get_xdata()) for line in axes.lines):
        axes.text(0.5, 0.5, "These runs logged no loss.", ha="center", transform=axes.transAxes)
    axes.set_xlim(0, max(axes.get_xlim()[1], 1))
    axes.set_ylim(bottom=0)
    axes.xaxis.get_major_locator().set_params(integer=True)
    _add_legend(axes, lines, ranking)
    return render_figure(axes)


def _add_legend(axes: Any, handles: list[Any], ranking: Sequence[ConfigScores]) -> None:
    names = [config_scores.config.name for config_scores in ranking]
    axes.figure.legend(handles, names, loc="outside lower center", ncols=3, frameon=False)
    axes.grid(alpha=0.25)


def _read_losses(run: Path) -> dict[int, float]:
    """Return the loss by iteration. A resumed run's later logs override its earlier logs."""
    log_paths = sorted(run.glob("*/vis_data/scalars.json"))
    lines = (
        line
        for log_path in log_paths
        for line in log_path.read_text().splitlines()
        if line.endswith("}")
    )
    return dict(
        sorted(
            {
                record["step"]: record["loss"]
                for record in map(json.loads, lines)
                if "loss" in record
            }.items()
        )
    )


def plot_confusion(config_scores: ConfigScores, classes: Sequence[str]) -> np.ndarray:
    return draw_confusion(config_scores.confusions.sum(0), classes)
