import numpy as np
import pytest

from mmseg_diff.geo.writers import pictures
from mmseg_diff.report.plots import create_axes, render_figure


@pytest.mark.parametrize("names", [("建筑", "道路"), ("건물", "도로"), ("たて", "みち")])
def test_cjk_names_have_their_own_glyphs(names):
    pytest.importorskip("noto_cjk_sans_jp_regular")
    blank = np.zeros((1, 100, 3), np.uint8)
    for draw in (
        lambda name: pictures.add_caption(blank, name),
        lambda name: pictures.add_legend(blank, [name], [(0, 0, 0)]),
    ):
        assert not np.array_equal(*map(draw, names))  # Missing glyphs would be equal boxes.


@pytest.mark.filterwarnings("error:Glyph")
def test_charts_have_cjk_glyphs():
    pytest.importorskip("noto_cjk_sans_jp_regular")
    axes = create_axes(2, 2)
    axes.set_xticks([0, 1], ["建筑", "road"])
    assert render_figure(axes).shape == (320, 320, 3)


def test_errors_worked_by_hand():
    predicted, ground_truth = np.uint8([[0, 1, 1, 0, 255]]), np.uint8([[0, 1, 0, 255, 1]])
    picture = pictures.render_errors(predicted, ground_truth, [(255, 0, 0), (0, 0, 30)])
    expected = [(255, 170, 170), (170, 170, 180), pictures.ERROR_COLOUR, (0, 0, 0), (0, 0, 0)]
    assert picture.dtype == np.uint8 and np.array_equal(picture[0], expected)
