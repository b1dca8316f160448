import csv
import html
import io

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mmseg_diff.report.tables import format_csv, format_markdown

name_strategy = st.text("ab<>&|*_`[]()\\\"'=+-@~$#,", min_size=1, max_size=12)


@given(name_strategy)
def test_markdown_renders_a_name_as_it_is(name):
    page = MarkdownIt("gfm-like", {"linkify": False}).render(
        format_markdown([["a", "b"], [name, "1"]])
    )
    cell = page.split("<td>")[1].split("</td>")[0]
    assert "<" not in cell and html.unescape(cell) == name


@given(name_strategy)
def test_no_csv_cell_is_a_formula(name):
    ((cell, number),) = csv.reader(io.StringIO(format_csv([[name, "-1.5"]])))
    assert cell == (f"'{name}" if name[0] in "=+-@" else name) and number == "-1.5"
