"""Write a config for a directory of images and labels."""

import argparse
import shlex
from typing import Any

from mmseg_diff import apis
from mmseg_diff.cli.arguments import COUNT
from mmseg_diff.zoo import MODEL_BASES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data_dir", help="holds [{train,val}/]{images,labels,dsm}/NAME.*")
    parser.add_argument("--out", metavar="CONFIG", help="default: data_dir's name, with .py")
    parser.add_argument(
        "--model",
        metavar="NAME",
        help=f"{', '.join(MODEL_BASES)}, or the name or path of an mmseg config "
        "(default: the model of --from, or else pkdiff-fast)",
    )
    parser.add_argument("--classes", metavar="CSV", help="default: classes.csv in data_dir")
    parser.add_argument("--iters", **COUNT, help="training iterations")
    parser.add_argument("--batch-size", **COUNT, help="crops per batch on each rank")
    parser.add_argument(
        "--height",
        choices=["auto", "none", "absolute", "above_ground"],
        default="auto",
        help="the kind of height in dsm/, or none to ignore it",
    )
    parser.add_argument(
        "--attribute",
        metavar="NAME",
        help="the polygon attribute with the class, or none for footprints",
    )
    parser.add_argument("--from", dest="start_from", metavar="MODEL", help="fine-tune a model.pth")
    parser.add_argument("--teacher", metavar="MODEL", help="distil a model.pth into the new model")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing config")


def run(**options: Any) -> None:
    config = apis.init(**options)
    ddpm_configs = [config.with_stem(f"{config.stem}_ddpm")] * (options["model"] == "lulc-segnet")
    commands = [f"mmseg-diff train {shlex.quote(str(path))}" for path in (*ddpm_configs, config)]
    print(f"Next: {' && '.join(commands)}")
