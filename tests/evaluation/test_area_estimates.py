import numpy as np
import pytest

from mmseg_diff.evaluation.area_estimates import estimate_areas


def list_column(estimates, key):
    return [row[key] for row in estimates["per_class"].values()]


def test_the_worked_example_of_olofsson_2014():
    """Table 8 has the map's classes as rows, and a Landsat pixel is 0.09 ha."""
    counts = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    hectares = 0.09 * np.array([200_000, 150_000, 3_200_000, 6_450_000])
    estimates = estimate_areas(counts.T, hectares, list("abcd"))
    for key, expected in {
        "area": [21_158, 11_686, 285_770, 581_386],
        "area_ci": [6_158, 3_756, 15_510, 16_282],
        "users_accuracy": [88, 73, 93, 96],
        "users_accuracy_ci": [7, 10, 4, 2],
        "producers_accuracy": [75, 85, 93, 96],
    }.items():
        assert np.round(list_column(estimates, key)).tolist() == expected, key
    assert np.round(list_column(estimates, "producers_accuracy_ci")[::2]).tolist() == [21, 3]
    assert (round(estimates["OA"]), round(estimates["OA_ci"])) == (95, 2)


def test_the_intervals_have_the_width_that_repeated_sampling_gives():
    shares = np.array([[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0.15, 0.1, 0.75]])
    areas, generator = np.array([10.0, 30, 60]), np.random.default_rng(0)
    samples = [
        estimate_areas(generator.multinomial(200, shares).T, areas, list("abc"))
        for _ in range(1000)
    ]
    for key in ("area", "users_accuracy", "producers_accuracy"):
        values, widths = ([list_column(s, k) for s in samples] for k in (key, f"{key}_ci"))
        assert np.mean(widths, 0) == pytest.approx(1.96 * np.std(values, 0), rel=0.08)
    mean_areas = np.mean([list_column(sample, "area") for sample in samples], 0)
    assert mean_areas == pytest.approx(areas @ shares, rel=0.01)


def test_strata_with_one_point_or_none():
    confusion = np.array([[9, 0, 0], [0, 1, 0], [0, 0, 0]])
    estimates = estimate_areas(confusion, np.array([80.0, 20, 5]), list("abc"))
    assert list_column(estimates, "area") == [80, 20, None]
    assert list_column(estimates, "area_ci") == pytest.approx([1.96 * 20 * 0.5] * 2 + [None])
    assert (estimates["total_area"], estimates["unsampled_area"]) == (100, 5)
