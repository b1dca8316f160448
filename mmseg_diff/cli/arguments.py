"""Arguments that several commands take."""

import argparse
from typing import Any


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


#: The options of an ``add_argument`` call that takes a count.
COUNT: dict[str, Any] = {"type": parse_positive_integer, "metavar": "N"}


class _LazyDictAction(argparse.Action):
    """mmengine's ``DictAction``, imported only when it is needed."""

    def __call__(self, *arguments: Any, **options: Any) -> None:
        parser, _, values, *_ = arguments
        if not all("=" in value for value in values):
            parser.error("--cfg-options takes KEY=VALUE pairs")
        from mmengine.config import DictAction

        DictAction(self.option_strings, self.dest)(*arguments, **options)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a config file")
    add_config_options(parser)


def add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action=_LazyDictAction,
        metavar="KEY=VALUE",
        help="override config values, such as train_cfg.max_iters=2000",
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--work-dir", help="for logs and results (default: work_dirs/CONFIG_NAME)")
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the model.pth of a training run")
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers custom components; may be repeated",
    )
    parser.add_argument("--steps", **COUNT, help="denoising steps")


def add_overwrite_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that the command did not write"
    )
