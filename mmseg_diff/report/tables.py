"""One table as Markdown and CSV. Special characters in cells are escaped."""

import csv
import io
import re
from collections.abc import Sequence

Table = Sequence[Sequence[str]]


def format_markdown(table: Table, caption: str = "") -> str:
    def escape_cell(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))

    header, *rows = ([escape_cell(text) for text in row] for row in table)
    delimiter_row = ["---", *["--:"] * (len(header) - 1)]
    return (
        "".join(f"| {' | '.join(row)} |\n" for row in (header, delimiter_row, *rows))
        + f"\n{escape_cell(caption)}\n"
    )


def format_csv(table: Table) -> str:
    """A cell that a spreadsheet would parse as a formula gets a leading apostrophe."""

    def escape_cell(text: str) -> str:
        is_number = re.fullmatch(r"[+-]?\d+(\.\d+)?", text)
        return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) and not is_number else text

    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(
        [escape_cell(text) for text in row] for row in table
    )
    return output.getvalue()
