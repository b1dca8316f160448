"""Reading ``classes.csv``, including the dialects that spreadsheets export."""

import csv
import io
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from mmseg_diff.errors import FileError
from mmseg_diff.geo.legend import IGNORE, Legend, fold_name, is_ignored_name
from mmseg_diff.geo.palette import Colour, build_default_palette
from mmseg_diff.limits import MAX_CLASSES

_COLUMN_ALIASES = {
    "name": ("name", "class name", "class", "label"),
    "value": ("value", "id", "code", "index", "class id", "class", "label"),
    "colour": ("colour", "color", "rgb", "hex"),
    "red": ("red", "r"),
    "green": ("green", "g"),
    "blue": ("blue", "b"),
}


class ClassRow(NamedTuple):
    name: str
    value: int | None
    colour: Colour | None

    @property
    def is_ignored(self) -> bool:
        return is_ignored_name(self.name)


def read_table_legend(path: Path) -> Legend:
    """Return the legend of a class table, in which rows that share a name are one class."""
    rows = read_class_table(path)
    rows_by_name: dict[str, list[ClassRow]] = {}
    for row in rows:
        if not row.is_ignored:
            rows_by_name.setdefault(fold_name(row.name), []).append(row)
    groups = list(rows_by_name.values())
    if not 2 <= len(groups) <= MAX_CLASSES:
        raise FileError(path, f"lists {len(groups)} classes. List 2 to {MAX_CLASSES}.")
    names = [group[0].name for group in groups]
    palette = list(build_default_palette(names))
    values: list[int] = []
    aliases: dict[Any, int] = {}
    for index, group in enumerate(groups):
        class_values = [row.value for row in group if row.value is not None]
        colours = [row.colour for row in group if row.colour]
        values += class_values[:1]
        palette[index] = colours[0] if colours else palette[index]
        for codes in (class_values, colours):
            aliases |= {code: index for code in codes if code != codes[0]}
    if 0 < len(values) < len(groups):
        raise FileError(path, "gives values to only some classes. Give one to each, or to none.")
    ignore: list[Any] = [
        code for row in rows if row.is_ignored for code in row[1:] if code is not None
    ]
    if IGNORE not in (*values, *aliases, *ignore):
        ignore.append(IGNORE)
    return Legend(names, palette, values or None, ignore, aliases=list(aliases.items()))


def read_class_table(path: Path) -> list[ClassRow]:
    """Rows with a name and a value, a colour or both, in the file's order."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FileError(path, f"cannot be read ({error}). Save it as CSV UTF-8.") from error
    if text.count('"') % 2:
        raise FileError(path, "has a quotation mark that is never closed. Close or double it.")
    records = _parse_records(text)
    if not records:
        raise FileError(
            path,
            "has no header and rows of classes. Start it with the line value,name or "
            "colour,name, and save it as CSV UTF-8.",
        )
    rows: list[ClassRow] = []
    for line_number, cells in records:
        try:
            row = _parse_row(cells)
        except ValueError as error:
            raise FileError(path, f"has an error in line {line_number}: {error}.") from error
        for previous_row in rows:
            duplicates = [
                a
                for a, b in zip(row[1:], previous_row[1:], strict=True)
                if a is not None and a == b
            ]
            is_same_class = fold_name(row.name) == fold_name(previous_row.name)
            if duplicates and not (is_same_class or (row.is_ignored and previous_row.is_ignored)):
                raise FileError(
                    path,
                    f"has an error in line {line_number}: {duplicates[0]!r} is duplicated. "
                    "Keep one row.",
                )
        rows.append(row)
    return rows


def _parse_records(text: str) -> list[tuple[int, dict[str, str]]]:
    """Detect the delimiter and header, and return each later row's line number and cells."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for header in reader:
            titles = [title.strip().casefold().replace("_", " ") for title in header]
            columns = {
                key: titles.index(title)
                for key, aliases in _COLUMN_ALIASES.items()
                for title in reversed(aliases)
                if title in titles
            }
            if columns.get("value") == columns.get("name"):
                columns.pop("value", None)
            if "name" in columns and len(columns) > 1:
                return [
                    (reader.line_num, _extract_cells(row, columns, len(header)))
                    for row in reader
                    if any(cell.strip() for cell in row) and row != header
                ]
    return []


def _extract_cells(row: list[str], columns: dict[str, int], column_count: int) -> dict[str, str]:
    colour_column = columns.get("colour", columns.get("value", 0))
    if len(row) == column_count + 2 and all(
        part.strip().isdecimal() for part in row[colour_column : colour_column + 3]
    ):
        row = [
            *row[:colour_column],
            ",".join(row[colour_column : colour_column + 3]),
            *row[colour_column + 3 :],
        ]  # r,g,b without quotes
    cells = {key: row[column].strip() for key, column in columns.items() if column < len(row)}
    return cells | {"extra_cells": "".join(row[column_count:]).strip()}


def _parse_row(cells: dict[str, str]) -> ClassRow:
    if cells["extra_cells"]:
        raise ValueError("there are more cells than columns. Put a name with commas in quotes")
    # Format characters are valid: Persian and Indic scripts need zero-width joiners.
    if any(unicodedata.category(c) == "Cc" and not c.isspace() for c in cells.get("name", "")):
        raise ValueError("the name contains a control character. Type it again")
    value = cells.get("value", "")
    rgb_text = " ".join(cells.get(key, "") for key in ("red", "green", "blue")).strip()
    colour = cells.get("colour") or rgb_text
    integer_match = re.fullmatch(r"([+-]?\d+)([.,]0{1,2})?", value)
    if value and not integer_match and not colour:
        colour = value
    elif value and not integer_match:
        raise ValueError(f"the value {value!r} is not an integer")
    if not cells.get("name") or not (value or colour):
        raise ValueError("a class needs a name, and a value or a colour. Fill or remove the row")
    number = int(integer_match[1]) if integer_match else None
    return ClassRow(
        " ".join(cells["name"].split()), number, _parse_colour(colour) if colour else None
    )


def _parse_colour(text: str) -> Colour:
    if re.fullmatch(r"#?[0-9a-fA-F]{6}", text):
        red, green, blue = bytes.fromhex(text.removeprefix("#"))
        return red, green, blue
    match = re.fullmatch(
        r"(?:rgba?)?[(\[]?\s*(\d+)[,;\s]+(\d+)[,;\s]+(\d+)(?:[,;\s]+255)?\s*[)\]]?", text, re.I
    )
    if not match or max(map(int, match.groups())) > 255:
        raise ValueError(f"{text!r} is neither an integer nor a colour such as #8429f6")
    return int(match[1]), int(match[2]), int(match[3])
