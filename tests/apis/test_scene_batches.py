"""Small scenes in one batch, compared with each scene mapped alone."""

import numpy as np
import pytest
from helpers import read_raster, write_raster
from hypothesis import given
from hypothesis import strategies as st

from mmseg_diff import apis
from mmseg_diff.geo.raster import sources
from mmseg_diff.mapping.scene_batches import group_indices
from mmseg_diff.models.segmentors.predictor import WindowPredictor


@given(st.lists(st.integers(1, 6)), st.integers(1, 6))
def test_groups_keep_the_order_and_each_members_limit(sizes, max_size):
    groups = list(group_indices(range(len(sizes)), sizes, max_size))
    assert [index for group in groups for index in group] == list(range(len(sizes)))
    assert all(0 < len(group) <= min(max_size, *(sizes[i] for i in group)) for group in groups)


@pytest.mark.parametrize("is_out_of_memory", [False, True])
def test_a_batch_gives_each_scenes_own_map_and_error(
    tmp_path, training_artifacts, monkeypatch, is_out_of_memory
):
    model = apis.load_model(training_artifacts.model)
    for kind in ("images", "dsm"):
        values = read_raster(training_artifacts.data / f"val/{kind}/district3.tif")
        for index, width in enumerate([48, 40, 48, 48, 48]):
            write_raster(tmp_path / kind / f"{index}.tif", values[:, 20 * index :][:, :48, :width])
    (tmp_path / "dsm/2.tif").write_bytes(b"")
    batch_sizes, predict = [], WindowPredictor.__call__

    def predict_with_limit(predictor, windows):
        batch_sizes.append(len(windows))
        if is_out_of_memory and len(windows) > 1:
            raise MemoryError
        return predict(predictor, windows)

    monkeypatch.setattr(WindowPredictor, "__call__", predict_with_limit)
    with pytest.raises(apis.MappingError, match=r"(?s)1 of 5 .*2\.tif is empty"):
        apis.predict(model, tmp_path / "images", tmp_path / "maps", probabilities=tmp_path / "p")
    assert max(batch_sizes) == 3
    for index in (0, 1, 3, 4):
        path = tmp_path / f"{index}.tif"
        apis.predict(model, tmp_path / f"images/{index}.tif", probabilities=path)
        actual = read_raster(tmp_path / f"p/{index}_probabilities.tif")
        np.testing.assert_allclose(actual, read_raster(path), atol=0.03)


def test_a_batch_opens_no_file_for_its_signature(tmp_path, training_artifacts, monkeypatch):
    model = apis.load_model(training_artifacts.model)
    for kind in ("images", "dsm"):
        values = read_raster(training_artifacts.data / f"val/{kind}/district3.tif")
        for index in range(3):
            write_raster(tmp_path / kind / f"{index}.tif", values[:, :48, :48])
    with monkeypatch.context() as patch:
        patch.setattr(sources, "open_raster", lambda path: pytest.fail(f"{path} was opened"))
        assert len(apis.predict(model, tmp_path / "images", tmp_path / "maps").written) == 3
    # A rerun opens the files itself, and must compute the same signatures.
    assert len(apis.predict(model, tmp_path / "images", tmp_path / "maps").skipped) == 3
