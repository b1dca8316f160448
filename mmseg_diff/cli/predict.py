"""Map images with a trained model."""

import argparse
import math
import os
from typing import Any

from mmseg_diff import apis
from mmseg_diff.cli.arguments import COUNT, add_model_arguments
from mmseg_diff.cli.terminal import print_table, show_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "images", nargs="+", metavar="IMAGE", help="files, URLs, VRT mosaics or directories"
    )
    parser.add_argument("--area", metavar="FILE", help="polygons to crop the outputs to")
    parser.add_argument(
        "--bands", nargs="+", **COUNT, help="the image's bands to read, such as 1 2 3"
    )
    parser.add_argument(
        "--dsm", help="one DSM, a directory of them, or none for the image alone (default: ../dsm)"
    )
    parser.add_argument("--dtm", help="one terrain model, or a directory of them (default: ../dtm)")
    parser.add_argument(
        "--height", choices=["absolute", "above_ground"], help="state the kind of every DSM"
    )
    parser.add_argument(
        "--dsm-scale", type=float, metavar="FACTOR", help="from DSM values to the model's heights"
    )
    parser.add_argument(
        "--prior", metavar="PATH", help="an old map to update: a raster, polygons or a directory"
    )
    parser.add_argument(
        "--corrections", metavar="FILE", help="points, lines or polygons with a class attribute"
    )
    add_argument = parser.add_argument_group(
        "outputs: each a directory or a file. If --out is a file, adjacent tiles are joined"
    ).add_argument
    add_argument("--out", required=True, metavar="PATH", help="the map: a COG (.tif) or a .png")
    add_argument("--probabilities", metavar="PATH", help="one float band per class")
    add_argument("--uncertainty", metavar="PATH", help="from 0 (certain) to 1")
    add_argument("--vector", metavar="PATH", help="polygons: .gpkg, .shp, .geojson and others")
    add_argument("--changes", metavar="PATH", help="polygons where the map differs from --prior")
    add_argument("--preview", metavar="PATH", help="the image and the map side by side")
    add_argument("--png", action="store_true", help="write the maps in a directory as PNG files")
    add_argument("--codes", action="store_true", help="write your class codes instead of indices")
    add_argument("--overwrite", action="store_true", help="replace existing outputs")
    add_argument = parser.add_argument_group("polygons").add_argument
    add_argument(
        "--outlines", choices=["simple", "pixels"], default="simple", help="simplified or exact"
    )
    add_argument("--min-area", type=float, default=0, metavar="M2", help="merge smaller regions")
    names: dict[str, Any] = {"nargs": "+", "default": (), "metavar": "NAME"}
    add_argument("--vector-classes", **names, help="the classes to write (default: all)")
    add_argument("--square", **names, help="the classes that get right angles, such as building")
    add_argument = parser.add_argument_group("inference").add_argument
    add_argument(
        "--measure", choices=["doubt", "margin", "entropy"], default="doubt", help="of uncertainty"
    )
    add_argument(
        "--native-pixels", action="store_true", help="do not resample to the model's pixel size"
    )
    add_argument("--flips", action="store_true", help="average over flipped inputs")
    add_argument("--samples", **COUNT, default=1, help="noise samples to average")
    add_argument("--batch-size", **COUNT, help="windows per batch")
    add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def run(**options: Any) -> None:
    try:
        with show_progress("Mapping") as progress:
            report = apis.predict(**options, progress=progress)
    except apis.MappingError as error:
        _print_areas(error.report)
        raise
    _print_areas(report)


def _print_areas(report: "apis.MapReport") -> None:
    total = report.pixels.sum()
    if total and os.environ.get("RANK", "0") == "0":
        rows = [
            [
                name,
                f"{count:,}",
                "-" if math.isnan(area) else f"{area / 1e4:,.3f}",
                f"{count / total:.1%}",
            ]
            for name, count, area in zip(
                report.classes, report.pixels, report.square_metres, strict=True
            )
        ]
        print_table(["class", "pixels", "hectares", "share"], rows)
        if report.pixels_without_height:
            print(f"{report.pixels_without_height / total:.1%} of the pixels had no height.")
