"""Train a model, and score it on the validation scenes."""

import argparse
import os
from typing import Any

from mmseg_diff import apis
from mmseg_diff.cli.arguments import add_run_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--resume", action="store_true", help="resume from the latest checkpoint")
    parser.add_argument("--amp", action="store_true", help="float16, for GPUs that lack bf16")


def run(**options: Any) -> None:
    model_path = apis.train(**options)
    if os.environ.get("RANK", "0") == "0":
        print(f"Wrote {model_path}")
