"""Reading sample points from a CSV file, in the dialects that spreadsheets and GIS tools export."""

import codecs
import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rasterio.crs import CRS

from mmseg_diff.errors import FileError

_GEOGRAPHIC_AXES = ("lon|long|lng|longitude", "lat|latitude")
_PROJECTED_AXES = (
    "x|x ?coord(inate)?|(point|coord|center|centre) x|east(ing)?",
    "y|y ?coord(inate)?|(point|coord|center|centre) y|north(ing)?",
)
_WKT_POINT = re.compile(r"POINT\s*Z?\s*\(\s*(\S+)\s+([^\s)]+).*", re.IGNORECASE)


class PointTable(NamedTuple):
    """(N, 2) coordinates, their CRS if it is known, and N values for each attribute."""

    coordinates: np.ndarray
    crs: CRS | None
    attributes: dict[str, list[int | str | None]]


def read_point_table(path: Path, is_projected: bool = False) -> PointTable:
    """Read longitude and latitude in WGS 84, or else x and y or WKT points in an unknown CRS.

    Args:
        is_projected: Prefer x and y, if the file has both pairs of columns.
    """
    text = _decode_text(path.read_bytes())
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        try:
            rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
        except csv.Error:
            continue
        if len(rows) < 2 or len(rows[0][1]) < 2:
            continue
        (_, header), *rows = rows
        columns = {
            title.strip(): [row[index].strip() if index < len(row) else "" for _, row in rows]
            for index, title in enumerate(header)
        }
        if located := _pop_coordinates(columns, is_projected):
            cells, crs = located
            coordinates = [
                _parse_coordinates(path, line_number, pair, row[len(header) :])
                for (line_number, row), pair in zip(rows, cells, strict=True)
            ]
            attributes = {name: [*map(_parse_cell, column)] for name, column in columns.items()}
            return PointTable(np.array(coordinates), crs, attributes)
    raise FileError(
        path,
        "has no header and rows of sample points. Start it with the line x,y,class or "
        "longitude,latitude,class.",
    )


def _decode_text(content: bytes) -> str:
    """Excel saves UTF-16 or the Windows code page unless it is asked for UTF-8."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeError:
        return content.decode("cp1252", "replace")


def _pop_coordinates(
    columns: dict[str, list[str]], is_projected: bool
) -> tuple[list[tuple[str, ...]], CRS | None] | None:
    """Remove all coordinate columns. Return each row's x and y as text, and their CRS."""
    titles = {title: re.sub(r"[\W_]+", " ", title).casefold().strip() for title in columns}
    choices: list[tuple[list[tuple[str, ...]], CRS | None]] = []
    for axes, crs in ((_GEOGRAPHIC_AXES, CRS.from_epsg(4326)), (_PROJECTED_AXES, None)):
        x, y = (next((t for t in titles if re.fullmatch(a, titles[t])), None) for a in axes)
        if x and y:
            choices.append((list(zip(columns.pop(x), columns.pop(y), strict=True)), crs))
    for title in [title for title in columns if _WKT_POINT.fullmatch(columns[title][0])]:
        matches = [(_WKT_POINT.fullmatch(cell), cell) for cell in columns.pop(title)]
        choices.append(([match.groups() if match else (cell, "") for match, cell in matches], None))
    if is_projected:
        choices.sort(key=lambda choice: choice[1] is not None)
    return next(iter(choices), None)


def _parse_coordinates(
    path: Path, line_number: int, cells: tuple[str, ...], extra_cells: list[str]
) -> list[float]:
    if "".join(extra_cells).strip():
        raise FileError(
            path, f"has more cells than columns in line {line_number}. Quote values with commas."
        )
    try:
        return np.asarray_chkfinite([float(cell.replace(",", ".")) for cell in cells]).tolist()
    except ValueError as error:
        raise FileError(
            path,
            f"has the coordinates {cells} in line {line_number}. Write them as decimal numbers, "
            "or remove the row.",
        ) from error


def _parse_cell(text: str) -> int | str | None:
    if match := re.fullmatch(r"([+-]?\d+)([.,]0{1,2})?", text):
        return int(match[1])
    return None if text.casefold() in ("", "na", "n/a", "nan", "null") else text
