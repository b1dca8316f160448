"""Score a finished map against a raster, polygons or sample points."""

import argparse
from typing import Any

from mmseg_diff import apis
from mmseg_diff.cli.arguments import add_overwrite_option
from mmseg_diff.cli.terminal import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("map", help="a raster, polygons, or a directory of rasters")
    parser.add_argument(
        "reference", help="a raster, polygons, sample points, or a directory of labels"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="for the scores and pictures")
    parser.add_argument(
        "--classes",
        metavar="CSV",
        help="the reference's class table (default: classes.csv in its data directory)",
    )
    parser.add_argument("--map-classes", metavar="CSV", help="the map's class table")
    parser.add_argument("--attribute", metavar="NAME", help="the class attribute of vector files")
    parser.add_argument("--crs", help="the CRS of the sample points, such as EPSG:4326")
    parser.add_argument("--area", metavar="FILE", help="score only inside these polygons")
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="CLASS",
        help="leave a class out of mIoU and mF1; may be repeated",
    )
    add_overwrite_option(parser)


def run(**options: Any) -> None:
    report = apis.score(**options)
    if estimates := report.get("estimates"):
        _print_estimates(estimates)
    else:
        print_scores(report)
    print(f"Wrote the scores and pictures in {options['out']}")


def print_scores(report: dict[str, Any]) -> None:
    """Print each class's scores, and then the summary scores."""
    rows = [
        [name, *map(_format_score, scores.values())] for name, scores in report["per_class"].items()
    ]
    print_table(["class", "IoU", "F1", "precision", "recall"], rows)
    keys = [key for key in ("mIoU", "mIoU_all", "mF1", "OA", "kappa") if key in report]
    print(", ".join(f"{key} {_format_score(report[key])}" for key in keys))


def _format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.2f}"


def _print_estimates(estimates: dict[str, Any]) -> None:
    unit = estimates["area_unit"]
    decimals = 0 if estimates["total_area"] >= 10_000 else 2 + (estimates["total_area"] < 10)
    rows = [
        [
            name,
            f"{row['points']:,}",
            f"{row['mapped_area']:,.{decimals}f}",
            _format_interval(row, "area", decimals),
            _format_interval(row, "users_accuracy"),
            _format_interval(row, "producers_accuracy"),
        ]
        for name, row in estimates["per_class"].items()
    ]
    header = ["class", "points", f"mapped {unit}", f"estimated {unit}", "user's %", "producer's %"]
    print_table(header, rows)
    accuracy = _format_interval(estimates, "OA")
    print(f"Overall accuracy, weighted by area: {accuracy}%. All intervals are at 95% confidence.")


def _format_interval(values: dict[str, Any], key: str, decimals: int = 1) -> str:
    if values[key] is None:
        return "-"
    return f"{values[key]:,.{decimals}f} +/- {values[f'{key}_ci']:,.{decimals}f}"
