"""Rasters that the user names by a URL. Its credentials reach GDAL, and no message or output."""

import logging
import os
import re
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import rasterio
from rasterio._path import _UnparsedPath
from rasterio.errors import RasterioIOError
from rasterio.io import DatasetReader

from mmseg_diff.errors import FileError, InputError

_URL_PREFIX = re.compile(r"(https?|s3)://", re.IGNORECASE)
# These formats are self-contained. Others, such as VRT, may make GDAL open further URLs.
_DRIVERS = ["GTiff", "JP2OpenJPEG", "PNG", "JPEG", "WEBP"]
_OPEN_OPTIONS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",  # A sidecar file may be a VRT.
    "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/:/vsis3/",  # The file may change between two calls.
}
_DEFAULT_OPTIONS = {
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    "GDAL_HTTP_MAX_RETRY": "2",
    "GDAL_HTTP_RETRY_DELAY": "1",
}
_RASTERIO_LOGGERS = ("rasterio._env", "rasterio._err", "rasterio._base", "rasterio._io")
_secrets: set[str] = set()


def is_url(name: object) -> bool:
    return bool(_URL_PREFIX.match(str(name)))


class RemotePath(Path):
    """A URL as a path. Its text has no user name, password or query string."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            raise InputError("A URL has an invalid host. Percent-encode its password.") from None
        user, _, host = parts.netloc.rpartition("@")
        if not re.fullmatch(r"([\w.-]+|\[[\w:.]+\])(:\d+)?", host):
            raise InputError("A URL has an invalid host. Percent-encode its password.")
        self._url, self._text = url, f"{parts.scheme}://{host}{parts.path}"
        if parts.scheme == "s3" and user:
            raise InputError(
                f"{self._text} has credentials in its URL. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY instead."
            )
        self.gdal_name = f"/vsicurl/{parts._replace(fragment='').geturl()}"
        if parts.scheme == "s3":
            self.gdal_name = f"/vsis3/{host}{parts.path}"
        _secrets.update(filter(None, (user and f"{user}@", parts.query and f"?{parts.query}")))
        for name in _RASTERIO_LOGGERS:
            logging.getLogger(name).addFilter(_redact_record)
        super().__init__(f"{parts.scheme}:", host, unquote(parts.path).lstrip("/"))

    def __str__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and self._url == other._url

    def __hash__(self) -> int:
        return hash(self._url)

    def __reduce__(self) -> tuple:
        return type(self), (self._url,)

    def with_segments(self, *segments: Any) -> Any:
        return Path(*segments)


def parse_path(name: str | os.PathLike[str]) -> Path:
    """Return a ``RemotePath`` for an http, https or s3 URL. Only pass what the user typed."""
    if isinstance(name, str) and is_url(name):
        return RemotePath(name)
    if not isinstance(name, RemotePath) and re.match(r"(https?|s3):/(?!/)", str(name)):
        raise InputError("A URL needs two slashes after its scheme. Pass it as a str, not a Path.")
    return name if isinstance(name, Path) else Path(name)


def redact_credentials(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "")
    return text


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_credentials(record.getMessage()), None
    return True


class RemoteRaster:
    """A dataset whose ``name`` has no credentials."""

    def __init__(self, dataset: DatasetReader, name: str) -> None:
        self._dataset, self.name = dataset, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._dataset.close()


def open_url(path: RemotePath) -> DatasetReader:
    """Open a raster that GDAL reads by range requests."""
    defaults = {key: value for key, value in _DEFAULT_OPTIONS.items() if key not in os.environ}
    try:
        with rasterio.Env(**defaults, **_OPEN_OPTIONS):
            dataset = DatasetReader(_UnparsedPath(path.gdal_name), driver=_DRIVERS)
            has_external_overviews = bool(dataset.tags(ns="OVERVIEWS"))
    except RasterioIOError as error:
        raise FileError(
            path,
            f"could not be opened ({redact_credentials(str(error))}). Check the URL and its "
            "credentials. It must be a GeoTIFF, JPEG 2000, PNG, JPEG or WebP file, on a server "
            "that accepts range requests. A remote VRT is not read.",
        ) from None  # GDAL's message has the credentials.
    if has_external_overviews:
        raise FileError(path, "refers to another file for its overviews, which is not followed.")
    return RemoteRaster(dataset, str(path))
