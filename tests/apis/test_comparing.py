import csv
import json
import shutil
from html.parser import HTMLParser

import pytest
from helpers import SMALL_FAST

from mmseg_diff import apis
from mmseg_diff.cli import main
from mmseg_diff.comparison import runs
from mmseg_diff.errors import InputError

STOCK_CONFIG = """
model = dict(
    type="EncoderDecoder",
    backbone=dict(type="ResNet", depth=18, base_channels=8, stem_channels=8),
    decode_head=dict(type="FCNHead", in_channels=64, in_index=3, channels=8, num_classes=19),
)
"""
CLASS_NAME = "<script>=&$x_"


class PageParser(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts, self.sources = set(), set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.texts.add(data.strip())


@pytest.fixture
def in_process_runs(monkeypatch):
    """Start subprocesses only for the failing run and the stock model's test, to save imports."""
    run_in_subprocess = runs._run_command

    def run_command(run_directory, *arguments):
        name = run_directory.parent.name
        if name.startswith("broken") or (name.startswith("stock") and arguments[0] == "test"):
            run_in_subprocess(run_directory, *arguments)
        else:
            main([*map(str, arguments), "--work-dir", str(run_directory)])

    monkeypatch.setattr(runs, "_run_command", run_command)


@pytest.mark.usefixtures("in_process_runs", "short_timing")
def test_comparison_reports_failures_and_reuses_finished_runs(tmp_path, training_artifacts):
    table = tmp_path / "classes.csv"
    table.write_text(
        (training_artifacts.data / "classes.csv").read_text().replace("grass", CLASS_NAME)
    )
    config = apis.init(
        training_artifacts.data, tmp_path / "=<i>ours.py", classes=table, iters=3, batch_size=2
    )
    config.write_text(config.read_text() + SMALL_FAST)
    (tmp_path / "stock.py").write_text(STOCK_CONFIG)
    (tmp_path / "broken.py").write_text(config.read_text() + "model['neck'] = dict(nonsense=1)\n")
    configs, out = [config, tmp_path / "broken.py", tmp_path / "stock.py"], tmp_path / "out"
    result = apis.compare(configs, out)
    (failure,) = result.failures
    assert failure.startswith("broken, seed 0") and "nonsense" in failure

    modification_times = {path: path.stat().st_mtime_ns for path in out.rglob("model.pth")}
    assert len(modification_times) == 2
    apis.compare([config], out, seeds=2)
    result = apis.compare([config, tmp_path / "stock.py"], out)
    assert len(list(out.rglob("model.pth"))) == 3
    assert all(
        path.stat().st_mtime_ns == modification_time
        for path, modification_time in modification_times.items()
    )

    rows = {row["Model"]: row for row in csv.DictReader((out / "results.csv").open())}
    first, second = (
        json.loads(path.read_text())["mIoU"] for path in out.glob("runs/*ours*/seed*/metrics.json")
    )
    assert float(rows["'=<i>ours"]["mIoU"]) == pytest.approx((first + second) / 2, abs=0.006)
    assert float(rows["'=<i>ours"]["mIoU SD"]) == pytest.approx(
        abs(first - second) / 2**0.5, abs=0.006
    )
    assert (rows["stock"]["Pretrained"], rows["stock"]["Height"], rows["stock"]["Seeds"]) == (
        "no",
        "yes",
        "1",
    )
    page = PageParser(result.report.read_text())
    assert "script" not in page.tags and {CLASS_NAME, f"IoU {CLASS_NAME}", "=<i>ours"} <= page.texts
    assert {source.partition(";")[0] for source in page.sources} == {"data:image/png"}


def test_different_protocols_are_refused_before_training(tmp_path, training_artifacts):
    data = shutil.copytree(training_artifacts.data, tmp_path / "data")
    (data / "val/images/district5.tif").unlink()
    with pytest.raises(InputError, match=r"differ in their .*test scenes.* cannot be ranked"):
        apis.compare(
            [training_artifacts.config, apis.init(data, tmp_path / "other.py")], tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()
