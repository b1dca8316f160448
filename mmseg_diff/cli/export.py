"""Export a model to ONNX, with its normalisation."""

import argparse
from typing import Any

from mmseg_diff import apis
from mmseg_diff.cli.arguments import COUNT, add_model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--out", required=True, metavar="FILE.onnx")
    parser.add_argument("--window-size", **COUNT, help="fix the input's size")
    parser.add_argument(
        "--for",
        dest="target",
        choices=["deepness"],
        help="write the input and metadata that this QGIS plugin expects",
    )
    parser.add_argument(
        "--pixel-size",
        type=float,
        metavar="METRES",
        help="with --for deepness, the pixel size to map at (default: the model's)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")


def run(**options: Any) -> None:
    print(f"Wrote {apis.export(**options)}")
