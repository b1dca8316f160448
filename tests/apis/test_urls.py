"""Rasters on a loopback server that answers range requests."""

import json
import logging
import multiprocessing
import traceback
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
from helpers import GRID, read_raster, write_raster

from mmseg_diff import apis
from mmseg_diff.errors import InputError

pytestmark = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="the server is a forked process"
)


class RangeHandler(BaseHTTPRequestHandler):
    """Serves the working directory, and records each request in requests.log."""

    def do_GET(self):
        path = Path(self.path.partition("?")[0].rpartition("/")[2])
        content = path.read_bytes() if path.is_file() else b""
        start, _, end = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
        start = int(start or 0)
        body = content[start : int(end or len(content)) + 1]
        with open("requests.log", "a") as log:
            size = len(body) * (self.command == "GET")
            print(json.dumps([self.path, size, self.headers["Authorization"]]), file=log)
        self.send_response(404 if not path.is_file() else 206 if end else 200)
        if end:
            self.send_header(
                "Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}"
            )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The server is a process, because some of rasterio's calls hold the GIL during a request."""
    monkeypatch.chdir(tmp_path)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeHandler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        yield f"127.0.0.1:{server.server_port}"
        process.kill()
        process.join()


@pytest.fixture(scope="module")
def model(training_artifacts):
    model = apis.load_model(training_artifacts.model)
    model.segmentor.test_cfg = {"crop_size": 64}
    return model


def write_scene(training_artifacts, repeat_count=1):
    for kind in ("images", "dsm"):
        values = read_raster(training_artifacts.data / f"val/{kind}/district3.tif")
        values = np.tile(values, (1, repeat_count, repeat_count))
        write_raster(Path(f"{kind}.tif"), values, tiled=True, blockxsize=128, blockysize=128)


def read_requests():
    return [json.loads(line) for line in Path("requests.log").read_text().splitlines()]


def test_an_area_fetches_part_of_each_file_and_leaks_no_credentials(
    training_artifacts, model, host, caplog
):
    pytest.importorskip("pyogrio")
    caplog.set_level(logging.DEBUG)
    write_scene(training_artifacts, 12)
    ring = [GRID["transform"] * point for point in [(20, 20), (90, 20), (90, 80), (20, 20)]]
    crs = {"type": "name", "properties": {"name": GRID["crs"]}}
    Path("a.geojson").write_text(json.dumps({"type": "Polygon", "crs": crs, "coordinates": [ring]}))
    image, dsm = (f"http://me:SECRET@{host}/{kind}.tif?token=SECRET" for kind in ("images", "dsm"))
    report = apis.predict(model, image, "maps", dsm, area="a.geojson", vector="maps")
    expected = apis.predict(model, "images.tif", dsm="dsm.tif", area="a.geojson")
    np.testing.assert_array_equal(read_raster("maps/images.tif")[0], expected)
    for name in ("images.tif", "dsm.tif"):
        sizes = [size for path, size, _ in read_requests() if path == f"/{name}?token=SECRET"]
        assert 0 < sum(sizes) < Path(name).stat().st_size / 4
    assert {header for *_, header in read_requests()} == {
        f"Basic {b64encode(b'me:SECRET').decode()}"
    }
    assert apis.predict(
        model, image.replace("SECRET", "NEW"), "maps", dsm, area="a.geojson"
    ).skipped

    texts = [
        repr(report),
        *(path.read_bytes().decode("latin-1") for path in Path("maps").iterdir()),
    ]
    Path("cut.tif").write_bytes(Path("images.tif").read_bytes()[:9000])
    for name in ("cut", "absent"):
        with pytest.raises(apis.MappingError, match=rf"http://{host}/{name}\.tif could") as failure:
            apis.predict(model, image.replace("images", name), "maps", dsm, area="a.geojson")
        texts += [*traceback.format_exception(*failure.value.errors), repr(failure.value.report)]
    assert "SECRET" not in "".join([*texts, caplog.text])


def test_an_s3_url_is_read(training_artifacts, model, host, monkeypatch):
    write_scene(training_artifacts)
    options = dict(S3_ENDPOINT=host, NO_SIGN_REQUEST="YES", HTTPS="NO", VIRTUAL_HOSTING="FALSE")
    for name, value in options.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    actual = apis.predict(model, "s3://bucket/images.tif", dsm="s3://bucket/dsm.tif")
    np.testing.assert_array_equal(actual, apis.predict(model, "images.tif", dsm="dsm.tif"))


def test_a_url_inside_a_local_or_remote_vrt_is_not_followed(training_artifacts, model, host):
    write_scene(training_artifacts)
    rasterio.shutil.copy("images.tif", path := Path("a.vrt"), driver="VRT")
    url = f"/vsicurl/http://{host}/images.tif?token=SECRET"
    path.write_text(path.read_text().replace('"1">images.tif', f'"0">{url}'))
    for name in ("a.tif", "dsm.tif.ovr", "dsm.tif.msk"):
        Path(name).write_text(path.read_text())
    for image in ("a.vrt", f"http://{host}/a.vrt", f"http://{host}/a.tif"):
        with pytest.raises(InputError, match=r"only local rasters|remote VRT") as failure:
            apis.predict(model, image, dsm="dsm.tif")
        assert "SECRET" not in str(failure.value)
    apis.predict(model, "images.tif", dsm=f"http://{host}/dsm.tif")
    assert {path for path, *_ in read_requests()} == {"/a.vrt", "/a.tif", "/dsm.tif"}
