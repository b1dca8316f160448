"""Select LULC-SegNet's number of clusters by the gap statistic."""

import argparse
from typing import Any

from mmseg_diff import apis
from mmseg_diff.cli.arguments import (
    COUNT,
    add_config_arguments,
    add_overwrite_option,
    parse_positive_integer,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("checkpoint", help="stage 1's model.pth")
    parser.add_argument("--out", required=True, metavar="DIR", help="for the curve and the maps")
    parser.add_argument(
        "--largest", type=parse_positive_integer, default=9, metavar="K", help="the largest K"
    )
    parser.add_argument("--crops", **COUNT, default=8, help="crops to cluster")
    add_overwrite_option(parser)


def run(**options: Any) -> None:
    best_count = apis.choose_k(**options)
    print(f"Wrote gap.png and clusters.png in {options['out']}")
    if best_count == options["largest"]:
        print(f"The gap still rises at K = {best_count}, so it has no peak. See the cluster maps.")
    print(f"K = {best_count}. Use it with --cfg-options model.backbone.clusters={best_count}")
