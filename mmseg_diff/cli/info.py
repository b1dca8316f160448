"""Print what a model expects, and how it scored."""

import argparse
from typing import TYPE_CHECKING, Any

from mmseg_diff import apis
from mmseg_diff.cli.score import print_scores
from mmseg_diff.cli.terminal import print_table

if TYPE_CHECKING:
    from mmseg_diff.geo.bands import Bands
    from mmseg_diff.geo.legend import Legend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the model.pth of a training run")


def run(**options: Any) -> None:
    model = apis.info(**options)
    pixel_metres = model.bands.pixel_metres
    fields = {
        "Bands": _describe_bands(model.bands),
        "Band means": ", ".join(f"{mean:g}" for mean in model.bands.mean),
        "Height": _describe_height(model.bands),
        "Pixel size": f"{pixel_metres:.4g} m" if pixel_metres else "unknown",
        "Window": "{1} x {0} px".format(*model.window),
        **{key.replace("_", " ").capitalize(): name for key, name in model.network.items()},
        "Denoising steps": model.steps,
        "Weights": f"{model.weight_count:,}",
        "Iterations": model.iterations and f"{model.iterations:,}",
        "Model format": model.format,
    }
    for name, value in fields.items():
        if value is not None:
            print(f"{name + ':':<17}{value}")
    _print_classes(model.legend)
    if model.scores is None:
        print("The file holds no validation scores. Run mmseg-diff test to score it.")
        return
    count = model.scores["scene_count"]
    print(f"Scores in percent on {count:,} scene{'s' * (count != 1)}, from {model.scores_path}:")
    print_scores(model.scores)


def _describe_bands(bands: "Bands") -> str:
    text = f"{bands.optical} of {bands.dtype}"
    if bands.names:
        text += f" ({', '.join(name or 'unnamed' for name in bands.names)})"
    if bands.excluded:
        text += f", without the files' bands {list(bands.excluded)}"
    if bands.default_scaling:
        text += ", after a scale of {:g} and an offset of {:g}".format(*bands.default_scaling)
    return text


def _describe_height(bands: "Bands") -> str:
    if bands.height is None:
        return "not used"
    kind = "an absolute DSM" if bands.height == "absolute" else "height above ground"
    unit = f" in {bands.height_unit}" if bands.height_unit else ""
    return f"{'optional' if bands.height_optional else 'required'}, trained on {kind}{unit}"


def _print_classes(legend: "Legend") -> None:
    from mmseg_diff.geo.legend import format_codes

    codes = [*map(str, legend.values or "-" * len(legend.classes))]
    rows = [
        [str(index), name, codes[index], format_codes([legend.palette[index]])]
        for index, name in enumerate(legend.classes)
    ]
    print_table(["index", "class", "label code", "colour"], rows)
