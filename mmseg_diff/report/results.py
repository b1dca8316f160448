"""The cells of a comparison's tables."""

from collections.abc import Iterable, Sequence
from math import isnan
from statistics import mean, stdev

from mmseg_diff.comparison.cost import ModelCost
from mmseg_diff.comparison.scoring import ConfigScores
from mmseg_diff.report import latex

type Cells = list[tuple[str, str]]  # Each is a column title and a text.

_SCORE_TITLES = {
    "mIoU": "mIoU",
    "mIoU_all": "mIoU, all classes",
    "bIoU": "Boundary IoU",
    "mF1": "F1",
    "OA": "OA",
    "kappa": "Kappa",
}
_DIFFERENCE_TEMPLATES = {
    "Gap to first": "{0.points:.2f}",
    "95% from": "{0.low:.2f}",
    "95% to": "{0.high:.2f}",
    "p": "{0.p_value:.4f}",
}
_COST_FORMATTERS = {
    "Parameters (M)": lambda cost: f"{cost.parameters / 1e6:.2f}",
    "GFLOP": lambda cost: f"{cost.flops / 1e9:.1f}",
    "Tiles/s": lambda cost: f"{cost.tiles_per_second:.{0 if cost.tiles_per_second > 10 else 2}f}",
    "Peak memory (MB)": lambda cost: f"{cost.peak_bytes / 1e6:.0f}",
}


def build_table(
    ranking: Sequence[ConfigScores],
    costs: dict[str, ModelCost],
    sections: Sequence[str],
    separate_stdev: bool = False,
) -> list[list[str]]:
    """Return a header row and one row for each config, with the columns of ``sections``.

    Args:
        sections: Any of ``accuracy``, ``gap``, ``cost`` and ``classes``.
        separate_stdev: Give each standard deviation its own column, for a spreadsheet.
    """
    rows = []
    for config_scores in ranking:
        name = config_scores.config.name
        cells = _format_sections(config_scores, costs.get(name), separate_stdev)
        rows.append([("Model", name), *(cell for section in sections for cell in cells[section])])
    return [[title for title, _ in rows[0]], *([text for _, text in row] for row in rows)]


def format_paper_tables(
    ranking: Sequence[ConfigScores], costs: dict[str, ModelCost], protocol: str, hardware: str
) -> str:
    """Return LaTeX tables of the accuracy, the IoU by class, the cost and the training settings."""
    columns = {
        column[0]: column
        for column in zip(*build_table(ranking, costs, ["accuracy", "cost"]), strict=True)
    }

    def select_columns(titles: Iterable[str]) -> list[tuple[str, ...]]:
        selected = (columns[title] for title in ("Model", *titles) if title in columns)
        return list(zip(*selected, strict=True))

    class_names = list(ranking[0].seeds[0]["per_class"])
    class_table = [["Model", *class_names], *build_table(ranking, costs, ["classes"])[1:]]
    unit = "in percent"
    if any(len(config_scores.seeds) > 1 for config_scores in ranking):
        unit += " (mean ± standard deviation over seeds)"
    floats = [
        latex.format_latex(
            select_columns(_SCORE_TITLES.values()),
            f"Accuracy {unit}. {protocol}.",
            dict.fromkeys(_SCORE_TITLES.values(), max),
        ),
        latex.format_latex(class_table, f"IoU by class {unit}.", dict.fromkeys(class_names, max)),
        latex.format_latex(
            select_columns(_COST_FORMATTERS),
            f"Cost for 256 px tiles on {hardware}.",
            {title: max if title == "Tiles/s" else min for title in _COST_FORMATTERS},
        ),
        latex.format_latex(
            select_columns(["Pretrained", "Height", "Seeds", "Iterations x batch x px"]),
            "Training settings.",
        ),
    ]
    return "\n".join([latex.HEADER_COMMENT, *floats])


def _format_sections(
    config_scores: ConfigScores, cost: ModelCost | None, separate_stdev: bool
) -> dict[str, Cells]:
    config, seeds, difference = config_scores.config, config_scores.seeds, config_scores.difference
    scores = {
        title: [seed[key] for seed in seeds]
        for key, title in _SCORE_TITLES.items()
        if key in seeds[0]
    }
    class_ious = {
        f"IoU {name}": [seed["per_class"][name]["IoU"] for seed in seeds]
        for name in seeds[0]["per_class"]
    }
    return {
        "accuracy": [
            *_format_means(scores, separate_stdev),
            ("Pretrained", "yes" if config.pretrained else "no"),
            ("Height", "yes" if config.test_data.bands.height else "no"),
            ("Seeds", str(len(seeds))),
        ],
        "gap": [
            (
                title,
                ""
                if difference is None or isnan(difference.p_value)
                else template.format(difference),
            )
            for title, template in _DIFFERENCE_TEMPLATES.items()
        ],
        "cost": [
            ("Iterations x batch x px", config.budget),
            *(
                (title, formatter(cost) if cost else "")
                for title, formatter in _COST_FORMATTERS.items()
            ),
        ],
        "classes": _format_means(class_ious, separate_stdev),
    }


def _format_means(scores: dict[str, list[float | None]], separate_stdev: bool) -> Cells:
    """Format the mean and standard deviation over seeds of each score, ignoring None."""
    cells, digits = [], 2 if separate_stdev else 1
    for title, seed_values in scores.items():
        values = [value for value in seed_values if value is not None]
        mean_text = f"{mean(values):.{digits}f}" if values else ""
        stdev_text = f"{stdev(values):.{digits}f}" if len(values) > 1 else ""
        if separate_stdev:
            cells += [(title, mean_text), (f"{title} SD", stdev_text)]
        else:
            cells.append((title, " ± ".join(filter(None, [mean_text, stdev_text]))))
    return cells
