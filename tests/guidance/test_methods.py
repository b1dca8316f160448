import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.special import log_softmax

from mmseg_diff.guidance import fusion
from mmseg_diff.guidance.corrections import REACH, Corrections, MarkSeeds
from mmseg_diff.guidance.plane_file import PlaneFile
from mmseg_diff.guidance.registration import RegisteredPrior

SHAPE = 384, 640
WINDOW = slice(0, SHAPE[0]), slice(0, SHAPE[1])


def make_land_cover(seed=0):
    noise = np.random.default_rng(seed).standard_normal((4, *SHAPE))
    return ndimage.gaussian_filter(noise, (0, 12, 12)).argmax(0).astype(np.uint8)


def encode(classes):
    return classes == np.arange(4)[:, None, None]


def make_logits(classes, confidence=5):
    logits = confidence * ndimage.gaussian_filter(encode(classes).astype(np.float32), (0, 1, 1))
    return log_softmax(logits, 0)


def register(logits, prior):
    probabilities = np.exp(logits)
    return RegisteredPrior(lambda *w: probabilities[:, *w], lambda *w: prior[w], SHAPE)


def fuse(logits, prior, ground_truth):
    registered = register(logits, prior)
    is_allowed, match = encode(registered.read(*WINDOW)), registered.compute_match(*WINDOW, 4)
    pixels = encode(ground_truth).astype(np.float32)
    return fusion.fuse_prior(logits, is_allowed, pixels, match), is_allowed


def test_registration_recovers_an_offset_that_drifts():
    classes, (y, x) = make_land_cover(), np.indices(SHAPE)
    expected = np.stack([-20 + 6 * x / SHAPE[1], np.full(SHAPE, 9)])
    prior = ndimage.map_coordinates(classes, [y, x] - expected, order=0, mode="nearest")
    registered = register(make_logits(classes), prior)
    assert np.abs(registered.compute_offsets(*WINDOW) - expected).max() < 2
    assert (registered.read(*WINDOW) == classes)[24:, :-12].mean() > 0.97
    window = slice(100, 131), slice(250, 600)
    np.testing.assert_array_equal(registered.read(*window), registered.read(*WINDOW)[window])


def test_a_prior_mends_a_confusion_and_yields_to_a_new_object():
    prior = make_land_cover()
    ground_truth, new_object = prior.copy(), (slice(200, 230), slice(400, 440))
    prior[180:250, 380:460] = ground_truth[180:250, 380:460] = 1
    ground_truth[new_object] = 0
    logits = make_logits(ground_truth, 7)
    is_confused = (ground_truth == 2) & (np.arange(SHAPE[1]) < 300)
    logits[3][is_confused] = logits[2][is_confused] + 1
    fused, is_allowed = fuse(log_softmax(logits, 0), prior, ground_truth)
    assert (fused.argmax(0)[is_confused] == 2).mean() > 0.95
    assert (fused.argmax(0)[new_object] == 0)[2:-2, 2:-2].mean() > 0.98
    is_changed = fusion.find_changes(np.exp(log_softmax(fused, 0)), is_allowed)
    assert is_changed[new_object].mean() > 0.7
    assert is_changed[new_object].sum() > 0.9 * is_changed.sum()


def test_an_unrelated_prior_changes_nothing():
    classes = make_land_cover()
    logits = make_logits(classes, 2)
    fused, _ = fuse(logits, make_land_cover(seed=1), classes)
    assert (fused.argmax(0) == logits.argmax(0)).mean() > 0.995


def apply_marks(pixels, logits, marks, window=WINDOW):
    corrections = Corrections(lambda *w: (logits[:, *w], pixels[:, *w]), SHAPE)
    for row, column, class_index in marks:
        bounds = slice(row, row + 1), slice(column, column + 1)
        corrections.add_mark(MarkSeeds(class_index, np.array([[row, column]]), bounds))
    result = logits[:, *window].copy()
    corrections.apply(result, *window)
    return result


@pytest.mark.parametrize("side", [16, 90])
def test_a_click_fills_its_object_and_not_the_similar_one_beside_it(side):
    is_meant, is_other = np.zeros((2, *SHAPE), bool)
    is_meant[200 : 200 + side, 200 : 200 + side] = True
    is_other[200 : 200 + side, 170:190] = True
    pixels = np.stack([2.0 * (is_meant | is_other)] * 3).astype(np.float32)
    logits = make_logits(np.ones(SHAPE, np.uint8), 3)
    is_corrected = apply_marks(pixels, logits, [(208, 208, 0)]).argmax(0) == 0
    assert is_corrected[ndimage.binary_erosion(is_meant, iterations=3)].all()
    assert not is_corrected[~ndimage.binary_dilation(is_meant, iterations=2)].any()


def test_a_second_mark_takes_back_what_the_first_overran():
    pixels, logits = np.zeros((3, *SHAPE), np.float32), make_logits(np.ones(SHAPE, np.uint8), 3)
    pixels[0] = np.arange(SHAPE[1]) / 200
    assert apply_marks(pixels, logits, [(200, 200, 0)]).argmax(0)[200, 250] == 0
    classes = apply_marks(pixels, logits, [(200, 200, 0), (200, 260, 1)]).argmax(0)
    assert classes[200, [200, 220, 240, 260, 280]].tolist() == [0, 0, 1, 1, 1]


@given(st.integers(0, 2**16))
def test_marks_have_the_same_effect_in_any_window_and_order(seed):
    rng = np.random.default_rng(seed)
    pixels, logits = (rng.random((2, 3, *SHAPE), np.float32) - 0.5) / 20
    marks = rng.integers(0, (*SHAPE, 3), (2, 3)).tolist()
    expected = apply_marks(pixels, logits, marks)
    window = tuple(slice(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in SHAPE)
    np.testing.assert_allclose(
        apply_marks(pixels, logits, marks[::-1], window), expected[:, *window], atol=1e-5
    )
    rows, columns = np.nonzero((expected != logits).any(0))
    assert np.min([np.hypot(rows - y, columns - x) for y, x, _ in marks], 0).max() < REACH + 5


def test_a_plane_file_returns_what_was_written_and_leaves_no_file(tmp_path):
    expected = np.random.default_rng(0).integers(-99, 99, (3, 20, 30)).astype(np.float32)
    file = PlaneFile(3, (20, 30), tmp_path)
    for columns in (slice(11, 30), slice(0, 11)):
        file.write(expected[..., columns].copy(), slice(0, 20), columns)
    np.testing.assert_array_equal(file.read(slice(5, 20), slice(7, 29)), expected[:, 5:, 7:29])
    file.close()
    assert not list(tmp_path.iterdir())
