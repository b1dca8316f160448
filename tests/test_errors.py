import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from mmseg_diff import apis
from mmseg_diff.engine.faults import initialise_worker
from mmseg_diff.errors import AggregateError, ConfigError, DivergenceError, FileError
from mmseg_diff.geo.raster.io import open_raster


def test_every_error_survives_pickling():
    file_error = FileError("a.tif", "is empty.")
    report = apis.MapReport(["a"], np.zeros(1), np.zeros(1), errors={Path("a.tif"): file_error})
    for error in (
        file_error,
        ConfigError("bands", "is invalid."),
        DivergenceError("loss is", 7),
        AggregateError("Faults:", [file_error, "another"]),
        apis.MappingError(report),
    ):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), repr(vars(copy))) == (
            type(error),
            str(error),
            repr(vars(error)),
        )
    assert copy.report.failed == {Path("a.tif"): "a.tif is empty."}


def test_a_data_workers_error_keeps_its_fields_and_traceback(tmp_path):
    loader = DataLoader(
        [tmp_path / "a.tif"],
        batch_size=None,
        collate_fn=open_raster,
        num_workers=1,
        worker_init_fn=partial(initialise_worker, None),
        multiprocessing_context="fork",
    )
    with pytest.raises(FileError) as raised:
        list(loader)
    assert raised.value.path == tmp_path / "a.tif" and "Traceback" not in str(raised.value)
    assert "in open_raster" in raised.value.__notes__[0]


def test_a_bug_in_mapping_is_reported_with_its_traceback(tmp_path, training_artifacts, monkeypatch):
    def divide_by_zero(probabilities):
        return 1 / 0

    monkeypatch.setattr("mmseg_diff.mapping.stream.compute_argmax", divide_by_zero)
    with pytest.raises(apis.MappingError, match="in divide_by_zero"):
        apis.predict(training_artifacts.model, training_artifacts.data / "val/images", tmp_path)
