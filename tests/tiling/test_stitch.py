import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mmseg_diff.tiling.grid import Axis, fit_window
from mmseg_diff.tiling.settings import WindowSettings
from mmseg_diff.tiling.stitch import stitch


def stitch_scene(predict, scene, window, stride, blend="taper", batch_size=3):
    grid = WindowSettings(stride=stride, blend=blend).build_grid(scene.shape[1:], window, 1)
    result, write_counts = torch.zeros_like(scene), torch.zeros(scene.shape[1:])
    for block in stitch(predict, lambda y, x: scene[:, y, x], grid, len(scene), batch_size):
        result[:, block.rows, block.columns] = block.probabilities
        write_counts[block.rows, block.columns] += 1
        torch.testing.assert_close(
            block.pixels, scene[:, block.rows, block.columns], equal_nan=True
        )
    assert (write_counts == 1).all()
    return result


side_lengths = st.integers(1, 70)


@given(
    side_lengths,
    side_lengths,
    st.integers(3, 16),
    st.sampled_from(["taper", "even"]),
    st.integers(1, 9),
)
def test_an_identity_predictor_reproduces_the_scene(height, width, stride, blend, batch_size):
    scene = torch.rand(2, height, width, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        stitch_scene(torch.clone, scene, 16, stride, blend, batch_size), scene
    )


@pytest.mark.parametrize("shape", [(45, 61), (20, 20_000)])  # The second has three panels.
def test_even_blending_equals_a_plain_average(shape):
    def predict(windows):
        return windows.cumsum(-1) + windows.mean((2, 3), keepdim=True)

    scene = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
    total, count = torch.zeros_like(scene), torch.zeros_like(scene)
    for y in {*range(0, shape[0] - 16, 11), shape[0] - 16}:
        for x in {*range(0, shape[1] - 16, 11), shape[1] - 16}:
            total[:, y : y + 16, x : x + 16] += predict(scene[None, :, y : y + 16, x : x + 16])[0]
            count[:, y : y + 16, x : x + 16] += 1
    torch.testing.assert_close(stitch_scene(predict, scene, 16, 11, "even"), total / count)


def test_tapering_suppresses_errors_at_window_borders():
    def zero_border(windows):
        return F.pad(windows[..., 1:-1, 1:-1], (1, 1, 1, 1))

    scene = torch.ones(1, 160, 160)
    assert stitch_scene(zero_border, scene, 64, 48)[:, 1:-1, 1:-1].min() > 0.99
    assert stitch_scene(zero_border, scene, 64, 48, "even")[:, 1:-1, 1:-1].min() < 0.6


def test_empty_windows_are_skipped():
    scene, counts = torch.full((1, 64, 64), torch.nan), []
    scene[0, 20, 40] = 3

    def predict(windows):
        counts.append(len(windows))
        return windows.nan_to_num()

    assert stitch_scene(predict, scene, 16, 16)[0, 20, 40] == 3 and counts == [1]


@pytest.mark.parametrize("shape", [(6000, 6000), (50_000, 50_000), (300, 900_000)])
def test_blocks_stay_small_and_few_windows_run_twice(shape):
    grid = WindowSettings(stride=192).build_grid(shape, 256, 1)
    counts = [len(block.tops) * len(block.lefts) for block in grid.iterate_blocks(16, 7)]
    assert max(counts) <= 45 and len(grid) <= sum(counts) < 1.05 * len(grid)


@given(st.integers(1, 5000), st.sampled_from([128, 200, 512]), st.sampled_from([0, 16, 64]))
def test_fit_window_minimises_the_count_and_then_the_size(length, max_side, overlap):
    def count_windows(side):
        return len(Axis(length, side, side - overlap, "even").starts)

    side, stride = fit_window(length, max_side, overlap, 32)
    if length <= max_side:
        assert side == stride == length
    else:
        sides = [
            n
            for n in (*range(96, max_side, 32), max_side)
            if count_windows(n) == count_windows(max_side)
        ]
        assert (side, stride) == (sides[0], sides[0] - overlap)


@pytest.mark.parametrize("margin", [0, 1, 14])
@pytest.mark.parametrize("window_count", [1, 3, 50])
def test_narrow_blocks_and_margins_keep_the_values(window_count, margin, monkeypatch):
    def predict(windows):
        return windows.cumsum(-1) + windows.mean((2, 3), keepdim=True)

    scene = torch.rand(1, 40, 150, generator=torch.Generator().manual_seed(0))
    expected = F.pad(stitch_scene(predict, scene, 16, 11), (margin, 0, margin, 0))
    monkeypatch.setattr("mmseg_diff.tiling.grid._PANEL_WIDTH", 64)
    grid = WindowSettings(stride=11).build_grid(scene.shape[1:], 16, 1)
    options = dict(max_block_pixels=window_count * 16 * 16, margin=margin)
    write_counts = torch.zeros(scene.shape[1:])
    for block in stitch(predict, lambda y, x: scene[:, y, x], grid, 1, 4, **options):
        rows, columns = (slice(side.start, side.stop + margin) for side in block[:2])
        torch.testing.assert_close(block.probabilities, expected[:, rows, columns])
        assert torch.equal(block.pixels, scene[:, block.rows, block.columns])
        assert block.pixels.numel() <= options["max_block_pixels"]
        write_counts[block.rows, block.columns] += 1
    assert (write_counts == 1).all()
