"""Peak memory and CPU time of writing polygons, for a large map that is tiled from real ones.

    python benchmarks/polygons.py maps/*.tif --side 20000 --roads 1 --square 0

The maps are labels or predictions that hold class indices. Each run is a new process.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, product
from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import from_origin
from rasterio.windows import Window

from mmseg_diff.geo.legend import IGNORE, Legend
from mmseg_diff.geo.outlines.options import OutlineOptions
from mmseg_diff.geo.writers.polygons import write_polygons

TILE_SIDE = 512
GDAL_CACHE_BYTES = 96 << 20  # As in ``predict``.


def write_tiled_map(path, sources, side, road_class):
    """With ``road_class``, a grid of roads joins that class into one region across the map."""
    tiles = []
    for source in sources:
        with rasterio.open(source) as raster:
            values = raster.read(1)
        for top, left in product(*(range(0, n - TILE_SIDE + 1, TILE_SIDE) for n in values.shape)):
            tiles.append(tile := values[top : top + TILE_SIDE, left : left + TILE_SIDE].copy())
            if road_class is not None:
                tile[:8] = tile[:, :8] = road_class
    profile = dict(width=side, height=side, count=1, dtype="uint8", nodata=IGNORE, tiled=True)
    grid = dict(crs="EPSG:2154", transform=from_origin(700_000, 6_300_000, 0.4, 0.4))
    with rasterio.open(path, "w", compress="deflate", zlevel=1, **profile, **grid) as raster:
        corners = product(range(0, side, TILE_SIDE), repeat=2)
        for (top, left), tile in zip(corners, cycle(tiles)):
            tile = tile[: side - top, : side - left]
            raster.write(tile, 1, window=Window(left, top, *tile.shape[::-1]))
    return int(np.max(tiles, where=np.not_equal(tiles, IGNORE), initial=1)) + 1


def measure_writing(map_path, path, class_count, options):
    """Return the CPU seconds and the peak resident megabytes of this process."""
    start = time.process_time()
    with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
        write_polygons(map_path, path, Legend([*map(str, range(class_count))]), options=options)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run_in_subprocess(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("maps", nargs="+", type=Path)
    parser.add_argument("--side", nargs="+", type=int, default=[20_000], help="in pixels")
    parser.add_argument("--roads", type=int, help="the class of a grid of roads to add")
    parser.add_argument("--suffix", default=".gpkg")
    parser.add_argument("--outlines", default="simple")
    parser.add_argument("--min-area", type=float, default=0)
    parser.add_argument("--square", nargs="+", default=(), help="class indices")
    arguments = parser.parse_args()
    options = OutlineOptions(arguments.outlines, arguments.min_area, square=arguments.square)
    for side in arguments.side:
        with tempfile.TemporaryDirectory() as directory:
            map_path, path = Path(directory, "map.tif"), Path(directory, f"map{arguments.suffix}")
            class_count = run_in_subprocess(
                write_tiled_map, map_path, arguments.maps, side, arguments.roads
            )
            seconds, peak = run_in_subprocess(measure_writing, map_path, path, class_count, options)
            size = path.stat().st_size / 2**20
            print(f"{side} px: {seconds:.1f} CPU s, peak {peak:.0f} MB, file {size:.0f} MB")


if __name__ == "__main__":
    main()
