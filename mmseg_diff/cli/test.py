"""Score a checkpoint on the test scenes."""

import argparse
from typing import Any

from mmseg_diff import apis
from mmseg_diff.cli.arguments import add_overwrite_option, add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("checkpoint", help="a model.pth or iter_N.pth")
    parser.add_argument("--tta", action="store_true", help="average over flipped inputs")
    parser.add_argument("--out", metavar="DIR", help="write the predictions as PNG files")
    parser.add_argument("--show-dir", metavar="DIR", help="draw image, label, map and errors")
    parser.add_argument("--show", action="store_true", help="show those images on the screen")
    parser.add_argument("--wait-time", type=float, default=2, help="seconds per image")
    add_overwrite_option(parser)


def run(**options: Any) -> None:
    apis.test(**options)
