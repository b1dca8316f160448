"""Train, score and map on a synthetic town, without network access."""

import argparse
from typing import Any

from mmseg_diff import apis
from mmseg_diff.cli.arguments import add_overwrite_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", default="demo", metavar="DIR", help="default: demo")
    add_overwrite_option(parser)


def run(**options: Any) -> None:
    print(f"Open {apis.demo(**options)} in a browser.")
