import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmseg_diff.datasets import SurveyJitter
from mmseg_diff.geo.bands import Bands


def make_crop(band_count=3, shape=(24, 20)):
    pixels = np.random.default_rng(0).uniform(40, 180, (*shape, band_count + 1))
    return pixels.astype(np.float32)


def apply_jitter(pixels, bands, seed, crop_id=10_000, **options):
    np.random.seed(seed)
    return SurveyJitter(**options)({"img": pixels, "bands": bands, "crop_id": crop_id})["img"]


def make_bands(band_count=3, factor=1, **fields):
    mean, std = [110 * factor] * band_count, [40 * factor] * band_count
    return Bands(mean, std, **{"dtype": "float32", "height": "above_ground", **fields})


@given(st.integers(0, 2**31), st.sampled_from([1, 2, 3, 4, 13]), st.sampled_from([1e-4, 257]))
def test_a_change_does_not_depend_on_the_unit_and_keeps_nodata(seed, band_count, factor):
    pixels = make_crop(band_count)
    pixels[:5, :7, :-1] = np.nan
    original, units = pixels.copy(), np.float32([*[factor] * band_count, 1])
    expected = apply_jitter(pixels, make_bands(band_count), seed, strength=3)
    actual = apply_jitter(pixels * units, make_bands(band_count, factor), seed, strength=3)
    np.testing.assert_array_equal(pixels, original)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(original))
    assert np.nanmedian(np.abs(actual / units - expected)) < 0.5  # JPEG amplifies rounding.


@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (8, 8)])
def test_every_change_accepts_a_tiny_crop(shape):
    altered = apply_jitter(make_crop(shape=shape), make_bands(), 0, strength=20)
    assert altered.shape == (*shape, 4) and np.isfinite(altered).all()


@pytest.mark.parametrize("is_optional, expected_rate", [(True, 0.3), (False, 0)])
def test_height_is_removed_only_where_it_is_optional(is_optional, expected_rate):
    bands = make_bands(height_optional=is_optional)
    crops = [
        apply_jitter(make_crop(), bands, seed, strength=0, height_dropout=0.3)
        for seed in range(300)
    ]
    rate = np.mean([np.isnan(crop[..., -1]).all() for crop in crops])
    assert rate == pytest.approx(expected_rate, abs=0.07)


def test_the_first_crops_are_seldom_altered_and_later_ones_mostly():
    def measure_rate(crop_id):
        crops = [apply_jitter(make_crop(), make_bands(), seed, crop_id) for seed in range(60)]
        return np.mean([(crop != make_crop())[..., :3].any() for crop in crops])

    seed_bits = 7 << 32
    assert measure_rate(seed_bits + 5) < 0.1
    assert 0.5 < measure_rate(seed_bits + 5000) < 0.95


def test_a_band_far_from_zero_changes_in_proportion_to_its_spread():
    pixels = make_crop(1)[..., :1] + 30_000
    bands = Bands([30_110], [40], "uint16")
    shifts = [np.abs(apply_jitter(pixels, bands, seed) - pixels).mean() for seed in range(50)]
    assert 40 < max(shifts) < 6 * 40
