"""Images, heights and class maps as (H, W, 3) uint8 arrays for visualisation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from mmseg_diff.files import write_file_atomically
from mmseg_diff.geo.palette import ERROR_COLOUR
from mmseg_diff.geo.writers.fonts import find_font

type Panels = list[tuple[str, np.ndarray]]  # Each is a caption and a picture.

_MIN_PANEL_WIDTH = 224
_BACKGROUND_VALUE = 255
_OWNER_COMMENT = "Written by mmseg_diff"
_HEADER_BYTES = 2048


def get_subsampling_stride(shape: Sequence[int], max_side: int = 2048) -> int:
    """Return the smallest stride that reduces ``shape`` to at most ``max_side`` per side."""
    return -(-max(shape) // max_side)


def render_image(optical: np.ndarray) -> np.ndarray:
    """Contrast-stretch the first three bands jointly, or else the first. Nodata is white."""
    rgb = optical[:3] if len(optical) >= 3 else optical[[0, 0, 0]]
    valid = rgb[np.isfinite(rgb)]
    low, high = np.percentile(valid, [0.5, 99.5]) if valid.size else (0, 1)
    stretched = ((rgb - low) / max(high - low, 1e-12)).clip(0, 1) * 255
    return np.nan_to_num(stretched, nan=_BACKGROUND_VALUE).astype(np.uint8).transpose(1, 2, 0)


def render_height(height: np.ndarray, scale: float) -> np.ndarray:
    return colormaps["magma"](np.arcsinh(height / scale) / 2.3, bytes=True)[..., :3]


def render_classes(classes: np.ndarray, palette: Sequence[Sequence[int]]) -> np.ndarray:
    """Ignored pixels are black."""
    table = np.zeros((256, 3), np.uint8)
    table[: len(palette)] = palette
    return table[classes]


def render_errors(
    predicted: np.ndarray, ground_truth: np.ndarray, palette: Sequence[Sequence[int]]
) -> np.ndarray:
    """Draw wrong pixels in ``ERROR_COLOUR``, and correct ones in a tint of their class's colour.

    Both arrays hold (H, W) class indices. A pixel is not scored, and is black, where either holds
    an index that ``palette`` lacks, such as 255.
    """
    tints = [[channel // 3 + 170 for channel in colour] for colour in palette]
    picture = render_classes(predicted, tints)
    picture[predicted != ground_truth] = ERROR_COLOUR
    picture[np.maximum(predicted, ground_truth) >= len(palette)] = 0
    return picture


def join_horizontally(pictures: Sequence[np.ndarray], gap: int = 8) -> np.ndarray:
    padded = [
        np.pad(p, [(0, 0), (0, gap), (0, 0)], constant_values=_BACKGROUND_VALUE) for p in pictures
    ]
    return np.hstack(padded)[:, :-gap]


def save_picture(
    picture: np.ndarray | Image.Image, path: Path, kind: str = "picture", **options: Any
) -> None:
    """Write a PNG or JPEG file with a comment that :func:`is_own_picture` recognises."""
    image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    text_chunks, comment = PngInfo(), f"{_OWNER_COMMENT}: {kind}"
    text_chunks.add_text("comment", comment)
    with write_file_atomically(path) as temporary_path:
        image.save(temporary_path, pnginfo=text_chunks, comment=comment, **options)


def is_own_picture(path: Path, kind: str = "picture") -> bool:
    """Return whether :func:`save_picture` wrote the file as ``kind``, or as any for ``""``."""
    with path.open("rb") as file:
        return f"{_OWNER_COMMENT}: {kind}".encode() in file.read(_HEADER_BYTES)


def enlarge_picture(picture: np.ndarray, factor: int) -> np.ndarray:
    return picture.repeat(factor, 0).repeat(factor, 1)


def _pad_to_width(picture: np.ndarray, width: int) -> np.ndarray:
    padding = [(0, 0), (0, width - picture.shape[1]), (0, 0)]
    return np.pad(picture, padding, constant_values=_BACKGROUND_VALUE)


def _load_font(text: str, scale: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(find_font(text), 14 * scale)


def add_caption(picture: np.ndarray, text: str, scale: float = 1) -> np.ndarray:
    """Add ``text`` above, in smaller type if it would be wider than the picture."""
    text, width = " ".join(text.split()), picture.shape[1]
    caption = Image.new("RGB", (width, round(24 * scale)), "white")
    fit = 0.95 * width / max(_load_font(text, scale).getlength(text), 1)
    font = _load_font(text, scale * min(max(fit, 0.6), 1))
    ImageDraw.Draw(caption).text((2, 19 * scale), text, "black", font, anchor="ls")
    return np.vstack([np.array(caption), picture])


def add_legend(
    picture: np.ndarray, classes: Sequence[str], palette: Sequence[Sequence[int]], scale: int = 1
) -> np.ndarray:
    """Add the class names and their colours underneath."""
    line_height, margin, side = 24 * scale, 4 * scale, 15 * scale
    width = max(picture.shape[1], 240)
    legend_image = Image.new("RGB", (width, line_height * len(classes) + 2 * margin), "white")
    draw, x, y = ImageDraw.Draw(legend_image), margin, 2 * margin
    for name, colour in zip(classes, palette, strict=True):
        text = " ".join(name.split())
        font = _load_font(text, scale)
        entry_width = round(font.getlength(text)) + 36 * scale
        if x > margin and x + entry_width > width:
            x, y = margin, y + line_height
        draw.rectangle((x, y, x + side, y + side), tuple(colour), "grey")
        draw.text((x + 21 * scale, y), text, "black", font)
        x += entry_width
    return np.vstack([_pad_to_width(picture, width), np.array(legend_image)[: y + line_height]])


def compose_figure(
    title: str, panels: Panels, key: Sequence[tuple[str, Sequence[int]]], column_count: int
) -> np.ndarray:
    """Lay out captioned panels of one size in rows, between a title and a key of named colours.

    Small panels are enlarged, and the text grows with the figure so that it stays legible.
    """
    height, width = panels[0][1].shape[:2]
    factor = -(-_MIN_PANEL_WIDTH // max(height, width))
    width = max(width * factor, _MIN_PANEL_WIDTH)
    scale = max(round(width * min(column_count, len(panels)) / 1000), 1)
    captioned = [
        add_caption(_pad_to_width(enlarge_picture(picture, factor), width), caption, scale)
        for caption, picture in panels
    ]
    rows = [
        join_horizontally(captioned[start : start + column_count], 8 * scale)
        for start in range(0, len(captioned), column_count)
    ]
    grid = np.vstack([_pad_to_width(row, rows[0].shape[1]) for row in rows])
    names, colours = zip(*key, strict=True)
    figure = add_legend(add_caption(grid, title, 1.25 * scale), names, colours, scale)
    margins = [(8 * scale, 8 * scale)] * 2 + [(0, 0)]
    return np.pad(figure, margins, constant_values=_BACKGROUND_VALUE)
