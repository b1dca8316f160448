"""Train several configs, score them on the same pixels, and write a report."""

import argparse
from typing import Any

from mmseg_diff import apis
from mmseg_diff.cli.arguments import COUNT, add_config_options, add_overwrite_option
from mmseg_diff.cli.terminal import print_table
from mmseg_diff.errors import AggregateError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "configs", nargs="+", metavar="CONFIG", help="a config path, or an mmseg config's name"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="for the runs and the report")
    parser.add_argument("--seeds", **COUNT, default=1, help="runs per config")
    add_config_options(parser)
    add_overwrite_option(parser)


def run(**options: Any) -> None:
    comparison = apis.compare(**options)
    print_table(comparison.table[0], comparison.table[1:])
    print(f"Wrote {comparison.report}")
    if comparison.failures:
        raise AggregateError("The report lacks these runs:", comparison.failures)
