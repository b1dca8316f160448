"""List every problem in a config's data, and draw a contact sheet of it."""

import argparse
from typing import Any

from mmseg_diff import apis
from mmseg_diff.cli.arguments import add_config_arguments
from mmseg_diff.cli.terminal import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--out", metavar="PNG", help="the contact sheet (default: in work_dirs)")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a picture that mmseg-diff did not write"
    )


def run(**options: Any) -> None:
    report = apis.check(**options)
    if split_counts := list(report.pixels.values()):
        rows = [
            [
                name,
                *(f"{counts[name] / max(sum(counts.values()), 1):.2%}" for counts in split_counts),
            ]
            for name in split_counts[0]
        ]
        print_table(["class", *report.pixels], rows)
    for note in report.findings.notes:
        print(f"Note: {note}")
    if report.sheet:
        print(f"Wrote {report.sheet}")
    report.findings.raise_problems()
    print("No problems found.")
