import colorsys
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.palette import ERROR_COLOUR, build_default_palette


def is_blue(colour):
    hue, saturation, _ = colorsys.rgb_to_hsv(*colour)
    return 190 < 360 * hue < 250 and saturation > 0.3


@pytest.mark.parametrize(
    "expected_name, names",
    [
        ("water", ["Water bodies", "WATER", "waterbody", "openWater", "sea", "Lakes", "2_rivers"]),
        ("building", ["Buildings", "built-up area", "rooftops", "water tower", "building-flooded"]),
        ("road", ["street", "Roads", "impervious_surfaces", "forest road", "road in forest"]),
        ("tree", ["Trees", "woodland", "broadleaf", "high vegetation", "Tree cover"]),
        ("grass", ["low_vegetation", "Grasslands", "grass and crops", "LowVeg"]),
        ("crops", ["Cropland", "agricultural land"]),
        ("bare", ["Bare soil", "bareland", "barren", "land"]),
        ("car", ["cars", "moving_car"]),
        ("snow", ["Snow/Ice"]),
        ("cloud", ["thin clouds"]),
        ("background", ["non-water", "nonforest", "not_building", "Clutter"]),
    ],
)
def test_spellings_of_a_class_have_one_colour(expected_name, names):
    expected = build_default_palette([expected_name])
    assert expected != build_default_palette(["class 1"])
    assert {name: build_default_palette([name]) for name in names} == dict.fromkeys(names, expected)


@pytest.mark.parametrize("name", ["season", "watermelon", "carrot", "office", "notch"])
def test_a_keyword_inside_another_word_is_ignored(name):
    assert build_default_palette([name]) == build_default_palette(["class 1"])


def test_several_water_classes_are_distinct_blues():
    palette = build_default_palette(["land", "river", "water", "lake", "sea"])[1:]
    assert all(map(is_blue, palette))
    assert min(np.linalg.norm(np.subtract(*pair)) for pair in combinations(palette, 2)) > 40


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from(["water", "tree", "road"]) | st.text("abc _-1", max_size=4), max_size=12
    )
)
def test_few_classes_have_distant_colours(names):
    colours = [*build_default_palette(names), (0, 0, 0), (255, 255, 255), ERROR_COLOUR]
    assert min(np.linalg.norm(np.subtract(*pair)) for pair in combinations(colours, 2)) > 20


@pytest.mark.parametrize("prefix", ["class", "water"])
def test_many_classes_have_distinct_colours(prefix):
    assert len(set(build_default_palette([f"{prefix} {index}" for index in range(254)]))) == 254


def test_a_stored_palette_is_kept():
    assert Legend(["water", "tree"], [[0, 255, 0], [0, 0, 255]]).palette[0] == (0, 255, 0)
