import itertools
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from sklearn import metrics

from mmseg_diff.evaluation import SceneMetric
from mmseg_diff.evaluation.scores import (
    compute_confusion_matrix,
    compute_scores,
    count_boundary_pixels,
)
from mmseg_diff.evaluation.significance import compute_paired_difference
from mmseg_diff.evaluation.uncertainty import MEASURES


@given(st.integers(2, 20), st.integers(0, 99))
def test_scores_against_scikit_learn(class_count, seed):
    rng = np.random.default_rng(seed)
    ground_truth = rng.integers(class_count, size=900).astype(np.uint8)
    predicted = np.where(rng.random(900) < 0.6, ground_truth, rng.integers(class_count, size=900))
    ground_truth[:50] = 255
    names = [str(index) for index in range(class_count)]
    scores = compute_scores(
        compute_confusion_matrix(ground_truth, predicted, class_count), names, excluded=names[-1:]
    )
    pair, included_labels = (ground_truth[50:], predicted[50:]), range(class_count - 1)
    expected = {
        "mIoU": metrics.jaccard_score(*pair, labels=included_labels, average="macro"),
        "mIoU_all": metrics.jaccard_score(*pair, average="macro"),
        "mF1": metrics.f1_score(*pair, labels=included_labels, average="macro"),
        "OA": metrics.accuracy_score(*pair),
        "kappa": metrics.cohen_kappa_score(*pair),
    }
    assert {key: scores[key] / 100 for key in expected} == pytest.approx(expected, abs=1e-5)


def test_counts_are_exact_on_36_megapixels():
    ground_truth, predicted = np.zeros((2, 6000, 6000), np.uint8)
    predicted[4000:] = predicted[0, 0] = 1
    assert compute_confusion_matrix(ground_truth, predicted, 2).tolist() == [
        [23_999_999, 12_000_001],
        [0, 0],
    ]


def test_an_absent_class_is_in_no_mean():
    scores = compute_scores(np.array([[3, 1, 0], [0, 4, 0], [0, 0, 0]]), "abc")
    assert scores["mIoU"] == 77.5 and scores["per_class"]["c"]["IoU"] is None


def test_boundary_iou_worked_by_hand():
    ground_truth, predicted = np.zeros((2, 4, 20), np.uint8)
    ground_truth[:, 10:], predicted[:, 11:] = 1, 1
    # Class 0 has the columns 7-9 against 8-10, and class 1 has 10-12 against 11-13.
    assert count_boundary_pixels(ground_truth, predicted, 2).tolist() == [[8, 8], [16, 16]]


def test_the_permutation_test_against_scipy_and_enumeration():
    first, second = np.random.default_rng(0).integers(1, 30, (2, 8, 3, 3)) + 40 * np.eye(
        3, dtype=int
    )
    first[:, 0, 0] += 25

    def compute_miou(units):
        return compute_scores(units.sum(0), "abc", "c")["mIoU"]

    swaps = np.array(list(itertools.product([False, True], repeat=8)))[..., None, None]
    differences = np.array(
        [
            compute_miou(np.where(swap, second, first))
            - compute_miou(np.where(swap, first, second))
            for swap in swaps
        ]
    )
    both = np.concatenate([first, second])
    reference = stats.permutation_test(
        (np.arange(8), np.arange(8, 16)),
        lambda a, b: compute_miou(both[a]) - compute_miou(both[b]),
        permutation_type="samples",
    )
    difference = compute_paired_difference(first, second, np.array([True, True, False]))
    assert difference.points == pytest.approx(differences[0], abs=1e-3)
    assert difference.p_value == (np.abs(differences) >= abs(differences[0])).mean()
    assert difference.p_value == reference.pvalue
    resamples = np.random.default_rng(1).integers(8, size=(2000, 8))
    resampled = [compute_miou(first[units]) - compute_miou(second[units]) for units in resamples]
    low, high = np.percentile(resampled, [2.5, 97.5])
    assert (difference.low, difference.high) == pytest.approx((low, high), abs=0.04 * (high - low))


@pytest.mark.filterwarnings("error")
def test_a_model_does_not_differ_from_itself():
    units = np.random.default_rng(0).integers(1, 30, (20, 3, 3))
    assert compute_paired_difference(units, units, np.ones(3, bool)) == (0, 0, 0, 1)


def test_uncertainty_measures():
    probabilities = torch.tensor([[0, 1, 0], [1 / 3] * 3, [0.3, 0.1, 0.6]]).T[:, None]
    entropy = stats.entropy([0.3, 0.1, 0.6], base=3)
    expected = {"doubt": [0, 2 / 3, 0.4], "margin": [0, 1, 0.7], "entropy": [0, 1, entropy]}
    for name, values in expected.items():
        np.testing.assert_allclose(MEASURES[name](probabilities)[0], values, atol=1e-6)


def test_a_uavid_submission(tmp_path):
    metric = SceneMetric(tmp_path)
    metric.dataset_meta = dict(classes="ab", palette=[(0, 0, 0), (128, 64, 128)], submission=True)
    names = ["seq21/Labels/000000", "seq22/Labels/000000"]
    metric.process(
        {},
        [
            dict(name=name, pred_sem_seg=dict(data=torch.full((1, 2, 3), i)))
            for i, name in enumerate(names)
        ],
    )
    assert metric.evaluate(2) == {}
    with zipfile.ZipFile(tmp_path / "submission.zip") as archive:
        assert archive.namelist() == [f"{name}.png" for name in names]
        assert np.array(Image.open(archive.open(f"{names[1]}.png")))[0, 0].tolist() == [
            128,
            64,
            128,
        ]
