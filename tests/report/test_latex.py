import re
from types import SimpleNamespace

from mmseg_diff.report.latex import format_latex
from mmseg_diff.report.results import format_paper_tables


def test_special_characters_are_escaped():
    text = format_latex([["Model", "50% & <more>"], [r"[a]_\input{x}--", "1 ± 2"]], "a_b\n\nc")
    assert r"Model & 50\% \& \textless{}more\textgreater{} \\" in text
    assert r"{[}a]\_\textbackslash{}input\{x\}-{}- & 1 $\pm$ 2 \\" in text
    assert r"\caption{a\_b c}" in text


def test_a_wide_table_is_split_and_keeps_every_column():
    titles = [f"class{index}" for index in range(40)]
    text = format_latex([["Model", *titles], ["a", *["10.0 ± 1.0"] * 40]], "IoU.")
    assert re.findall(r"class\d+", text) == titles
    assert max(map(len, re.findall(r"\{tabular\}\{(\w+)\}", text))) <= 8


def make_scores(name, values):
    bands = SimpleNamespace(height=None)
    config = SimpleNamespace(
        name=name, pretrained=True, budget="1 x 2 x 3", test_data=SimpleNamespace(bands=bands)
    )
    seeds = [
        dict(mIoU=value, OA=90, per_class={"GFLOP": dict(IoU=value), "absent": dict(IoU=None)})
        for value in values
    ]
    return SimpleNamespace(config=config, seeds=seeds, difference=None)


def test_best_values_are_bold_in_each_columns_direction():
    costs = dict(
        a=SimpleNamespace(parameters=9e6, flops=10e9, tiles_per_second=50, peak_bytes=9e6),
        b=SimpleNamespace(parameters=10e6, flops=9e9, tiles_per_second=9, peak_bytes=10e6),
    )
    ranking = [make_scores("a", [70, 72]), make_scores("b", [9]), make_scores("c", [8])]
    rows = format_paper_tables(ranking, costs, "Data: x", "a CPU").splitlines()
    for expected in (
        r"a & \textbf{71.0} $\pm$ 1.4 & \textbf{90.0} $\pm$ 0.0 \\",
        r"b & 9.0 & \textbf{90.0} \\",
        r"a & \textbf{71.0} $\pm$ 1.4 & -- \\",
        r"a & \textbf{9.00} & 10.0 & \textbf{50} & \textbf{9} \\",
        r"b & 10.00 & \textbf{9.0} & 9.00 & 10 \\",
        r"c & -- & -- & -- & -- \\",
        r"a & yes & no & 2 & 1 x 2 x 3 \\",
    ):
        assert expected in rows
