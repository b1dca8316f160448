"""A raster's size and georeference, without its open file."""

from dataclasses import dataclass, replace
from math import hypot
from typing import Any, Self

from affine import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.io import DatasetReader
from rasterio.rpc import RPC
from rasterio.windows import Window

from mmseg_diff.geo.raster.windows import get_full_window


@dataclass(frozen=True, eq=False)
class RasterGrid:
    """Replaces a dataset wherever no pixel is read. The attributes are those of rasterio."""

    name: str
    shape: tuple[int, int]
    crs: CRS | None
    transform: Affine
    gcps: tuple[Any, CRS | None] = ((), None)
    rpcs: RPC | None = None

    @classmethod
    def from_raster(cls, raster: DatasetReader) -> Self:
        return cls(
            raster.name, raster.shape, raster.crs, raster.transform, raster.gcps, raster.rpcs
        )

    @property
    def height(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        return self.shape[1]

    @property
    def res(self) -> tuple[float, float]:
        a, b, _, d, e, _ = self.transform[:6]
        return hypot(a, d), hypot(b, e)

    def crop(self, window: Window) -> Self:
        """Return the grid of ``window``, which may extend outside this one."""
        if window == get_full_window(self.shape):
            return self
        left, top, (points, points_crs) = window.col_off, window.row_off, self.gcps
        transform, rpcs = self.transform, self.rpcs
        if not (transform.is_identity and (points or rpcs)):
            transform *= Affine.translation(left, top)
        if rpcs:
            offsets = {"line_off": rpcs.line_off - top, "samp_off": rpcs.samp_off - left}
            rpcs = RPC(**rpcs.to_dict() | offsets)
        points = [GroundControlPoint(p.row - top, p.col - left, p.x, p.y, p.z) for p in points]
        shape = window.height, window.width
        return replace(self, shape=shape, transform=transform, gcps=(points, points_crs), rpcs=rpcs)
