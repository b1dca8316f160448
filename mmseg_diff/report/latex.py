"""Tables for a paper: booktabs floats that fit the line, with each column's best value in bold."""

import re
from collections.abc import Callable, Mapping, Sequence
from math import ceil

import numpy as np

from mmseg_diff.report.tables import Table

type SelectBest = Callable[[Sequence[float]], float]

HEADER_COMMENT = "% Needs \\usepackage{booktabs,graphicx} and \\usepackage[T1]{fontenc}.\n"

_LINE_CHARACTERS = 84  # About the text width of the article class, in \small.
_COLUMN_GAP_CHARACTERS = 2
_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\textquotedbl{}",
        "`": r"\textasciigrave{}",
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
    }
)


def escape_text(text: str) -> str:
    escaped = " ".join(text.split()).translate(_ESCAPES)
    return re.sub(r"([-,'])(?=\1)", r"\1{}", escaped)  # A pair would become a ligature.


def _format_column(column: Sequence[str], select_best: SelectBest | None) -> list[str]:
    """Escape a title and its cells. Means that tie as printed are all bold."""
    title, *cells = map(escape_text, column)
    means = [cell.partition(" ")[0] for cell in cells]
    if select_best is None or len(values := [float(mean) for mean in means if mean]) < 2:
        return [title, *(cell or "--" for cell in cells)]
    for index, mean in enumerate(means):
        if mean and float(mean) == select_best(values):
            cells[index] = rf"\textbf{{{mean}}}{cells[index].removeprefix(mean)}"
    return [title, *(cell or "--" for cell in cells)]


def format_latex(table: Table, caption: str, best: Mapping[str, SelectBest] | None = None) -> str:
    """Return ``table`` as one float, or as several that repeat its first column if it is wide.

    Args:
        best: ``max`` or ``min``, by the title of each column of numbers that has a best value.
    """
    names, *columns = zip(*table, strict=True)
    name_width, *widths = (
        max(map(len, column)) + _COLUMN_GAP_CHARACTERS for column in (names, *columns)
    )
    part_count = ceil(sum(widths) / max(_LINE_CHARACTERS - name_width, _LINE_CHARACTERS / 2))
    part_count = min(part_count, len(columns))
    formatted = [_format_column(column, (best or {}).get(column[0])) for column in columns]
    return "\n".join(
        _format_float(
            [_format_column(names, None), *(formatted[index] for index in indices)],
            f"{caption} Part {number} of {part_count}." if part_count > 1 else caption,
        )
        for number, indices in enumerate(np.array_split(range(len(columns)), part_count), 1)
    )


def _format_float(columns: Sequence[Sequence[str]], caption: str) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
    lines = [
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{escape_text(caption)}}}",
        r"\smallskip\small\setlength{\tabcolsep}{4pt}",
        r"\providecommand{\resizebox}[3]{#3}% Without graphicx, the table keeps its size.",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
