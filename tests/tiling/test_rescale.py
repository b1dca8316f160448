from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mmseg_diff.tiling import rescale
from mmseg_diff.tiling.rescale import AxisMapping, Resampler

side_lengths = st.integers(1, 60)


def resample(values, shape, **options):
    resampler = Resampler(values.shape[1:], shape, len(values), **options)
    rows, columns = slice(0, shape[0]), slice(0, shape[1])
    return resampler.read_averages(lambda y, x: values[:, y, x], rows, columns)


def make_values(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def test_a_reduction_averages_by_area():
    values = make_values(2, 21, 10)
    expected = values.repeat(2, 2).reshape(2, 7, 3, 4, 5).mean((2, 4))
    np.testing.assert_allclose(resample(values, (7, 4)), expected, atol=1e-6)


@pytest.mark.parametrize("interpolate, mode", [(True, "bilinear"), (False, "nearest-exact")])
def test_an_enlargement_matches_torch(interpolate, mode):
    values = make_values(2, 7, 11)
    expected = F.interpolate(torch.from_numpy(values)[None], (20, 13), mode=mode)[0]
    actual = resample(values, (20, 13), interpolate=interpolate)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_nodata_neither_spreads_nor_enters_the_mean():
    values = np.array([[[1, 3, np.nan, 5, np.nan, np.nan]]], np.float32)
    np.testing.assert_array_equal(resample(values, (1, 3))[0, 0], [2, 5, np.nan])
    np.testing.assert_array_equal(resample(values, (1, 24)), values.repeat(4, 2))


@pytest.mark.parametrize("shape", [(7, 11), (90, 23)])
def test_small_tiles_give_the_same_values(shape, monkeypatch):
    values, read_sizes = make_values(1, 50, 70), []
    values[:, 10:30, 5:40] = np.nan
    expected = resample(values, shape)

    def read_values(rows, columns):
        read_sizes.append(values[:, rows, columns].size)
        return values[:, rows, columns]

    monkeypatch.setattr(rescale, "_TILE_VALUES", 400)
    resampler, window = Resampler((50, 70), shape, 1), (slice(2, shape[0]), slice(3, 10))
    actual = resampler.read_averages(read_values, *window)
    np.testing.assert_allclose(actual, expected[:, *window], atol=1e-6)
    assert max(read_sizes) <= 500
    nearest = F.interpolate(torch.from_numpy(values)[None], shape, mode="nearest-exact")[0, 0]
    actual = resampler.read_nearest(lambda y, x: values[0, y, x], *window)
    np.testing.assert_array_equal(actual, nearest[window])


@given(side_lengths, side_lengths, st.integers(1, 9))
def test_source_blocks_with_a_margin_complete_each_target_once(source_length, target_length, step):
    axis, completed = AxisMapping(source_length, target_length), []
    for start, stop in pairwise([*range(0, source_length, step), source_length]):
        target = axis.find_completed(slice(start, stop))
        completed += range(target.start, target.stop)
        if target.start < target.stop:
            source, _ = axis.build_weights(target)
            assert start - axis.box_width <= source.start and source.stop <= stop
    assert completed == list(range(target_length))
