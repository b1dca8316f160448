"""The pictures that ``score`` writes: the errors and the confusion matrix."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.text import Text

from mmseg_diff.geo.legend import IGNORE, format_codes
from mmseg_diff.geo.palette import ERROR_COLOUR
from mmseg_diff.geo.writers.fonts import find_font
from mmseg_diff.scoring.counting import Thumbnails
from mmseg_diff.scoring.matching import ClassMatch

CORRECT_COLOUR, UNSCORED_COLOUR = (215, 215, 215), (255, 255, 255)
_PANEL_INCHES = 4.0
_KEY_COLUMN_COUNT = 4

# Dollar signs in names must not be parsed as mathtext.
_apply_style = rc_context({"text.parse_math": False, "font.size": 9})


@_apply_style
def draw_errors(thumbnails: Mapping[str, Thumbnails], match: ClassMatch, title: str) -> np.ndarray:
    """Draw a row for each scene, with its reference, its map and their differences."""
    colours = np.full((256, 3), UNSCORED_COLOUR, np.uint8)
    colours[: len(match.palette)] = match.palette
    entries = [
        *zip(match.classes, match.palette, strict=True),
        *(("correct", CORRECT_COLOUR), ("error", ERROR_COLOUR), ("not scored", UNSCORED_COLOUR)),
    ]
    ratios = [np.clip(np.divide(*scene.map.shape), 0.3, 1.5) for scene in thumbnails.values()]
    key_height = 0.22 * -(-len(entries) // _KEY_COLUMN_COUNT)
    height = _PANEL_INCHES * sum(ratios) + 0.3 * len(ratios) + key_height + 0.5
    figure = Figure((3 * _PANEL_INCHES, height), dpi=160, layout="constrained")
    rows = figure.subplots(len(ratios), 3, squeeze=False, height_ratios=ratios)
    for row, (name, scene) in zip(rows, thumbnails.items(), strict=True):
        _draw_scene(row, scene, match, colours)
        for axes, panel_name in zip(row, ("reference", "map", "errors"), strict=True):
            axes.set(title=f"{name[-40:]}: {panel_name}", xticks=[], yticks=[])
    handles = [Patch(facecolor=format_codes([colour]), edgecolor="grey") for _, colour in entries]
    labels = [name for name, _ in entries]
    figure.legend(handles, labels, loc="outside lower center", ncols=_KEY_COLUMN_COUNT)
    figure.suptitle(title, fontsize=12)
    return render_figure(figure)


def _draw_scene(row: Sequence[Any], scene: Thumbnails, match: ClassMatch, colours: Any) -> None:
    mapped = match.map_table[scene.map]
    options = {"interpolation": "nearest", "extent": (0, mapped.shape[1], mapped.shape[0], 0)}
    row[1].imshow(colours[mapped], **options)
    if scene.points is None:
        reference = match.reference_table[scene.reference]
        row[0].imshow(colours[reference], **options)
        row[2].imshow(_render_agreement(reference, mapped), **options)
        return
    x, y = scene.points[:, :2].T
    reference = match.reference_table[scene.points[:, 2].astype(int)]
    agreement = _render_agreement(reference, match.map_table[scene.points[:, 3].astype(int)])
    for axes, point_colours in ((row[0], colours[reference]), (row[2], agreement)):
        axes.imshow(colours[mapped], alpha=0.2, **options)
        axes.scatter(x, y, 22, point_colours / 255, edgecolors="black", linewidths=0.4)


def _render_agreement(reference: np.ndarray, mapped: np.ndarray) -> np.ndarray:
    states = np.where(np.maximum(reference, mapped) == IGNORE, 2, reference != mapped)
    return np.array([CORRECT_COLOUR, ERROR_COLOUR, UNSCORED_COLOUR], np.uint8)[states]


@_apply_style
def draw_confusion(confusion: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Draw the matrix with each row normalised to 100."""
    percentages = 100 * confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
    side = min(3.5 + 0.3 * len(classes), 16)
    figure = Figure((side, side), dpi=160, layout="constrained")
    axes = figure.add_subplot(xlabel="map", ylabel="reference")
    figure.suptitle("Confusion, in percent of each reference class")
    axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
    axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right")
    axes.set_yticks(range(len(classes)), classes)
    for (row, column), percentage in np.ndenumerate(percentages):
        if percentage >= 0.5 and len(classes) <= 40:
            colour = "white" if percentage > 55 else "black"
            axes.text(column, row, f"{percentage:.0f}", ha="center", va="center", color=colour)
    return render_figure(figure)


def render_figure(artist: Artist) -> np.ndarray:
    """Return the RGB pixels of a figure, or of the figure that holds ``artist``."""
    figure = cast(Figure, artist.figure)
    for label in figure.findobj(Text):
        if not label.get_text().isascii():
            label.get_fontproperties().set_file(find_font(label.get_text()))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
