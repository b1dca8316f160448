"""The jobs of a run: each scene's input files and output paths."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from rasterio.windows import Window

from mmseg_diff.errors import FileError, InputError
from mmseg_diff.files import check_outputs
from mmseg_diff.geo.raster.grid import RasterGrid
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.sources import list_source_files
from mmseg_diff.geo.raster.tile_layout import (
    build_joined_grid,
    find_adjacent_tiles,
    locate_joined_tiles,
)
from mmseg_diff.geo.raster.urls import is_url
from mmseg_diff.geo.raster.windows import get_full_window
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.listing import describe_skipped_files
from mmseg_diff.geo.tiles import Mosaic, Tile
from mmseg_diff.mapping.area import Area
from mmseg_diff.mapping.inputs import HeightSources, find_images
from mmseg_diff.mapping.outputs import Output

logger = logging.getLogger(__name__)

AREAS_TAG, HEIGHT_GAP_TAG = "MMSEG_DIFF_AREAS", "MMSEG_DIFF_WITHOUT_HEIGHT"
# The windows on the border between two batches run in both.
_BATCH_SIDE = 8192


class Region(NamedTuple):
    """The ``window`` of a mosaic that a job's outputs cover. They are nodata outside ``area``."""

    mosaic: Mosaic
    area: Area | None
    window: Window


@dataclass(frozen=True)
class Job:
    """A scene and its output files, of which the first is the class map.

    Attributes:
        replaceable_versions: With ``overwrite``, the outputs that existed when the run started.
        error: Why the scene's files could not be found or opened. It fails this job alone.
        grid: That of the outputs.
        region: None for a whole image that has no adjacent tiles.
        tiles: The scenes that a joined map consists of. Its ``scene`` only names it.
    """

    scene: Scene
    outputs: Sequence[Output] = ()
    overwrite: bool = False
    replaceable_versions: Mapping[Path, object] = field(default_factory=dict)
    error: InputError | None = None
    grid: RasterGrid | None = None
    region: Region | None = None
    tiles: Sequence[Scene] = ()

    @property
    def map_path(self) -> Path:
        return self.outputs[0].path

    def list_scenes(self) -> Sequence[Scene]:
        return self.tiles or [self.scene]

    def may_replace(self, path: Path) -> bool:
        """``overwrite`` does not extend to a file that a concurrent job has written."""
        return self.replaceable_versions.get(path) == _get_version(path)


def plan_jobs(
    sources: Sequence[Path],
    heights: HeightSources | None,
    targets: Sequence[Output],
    protected: Sequence[Path],
    overwrite: bool,
    band_indexes: tuple[int, ...] | None = None,
    area_path: Path | None = None,
) -> list[Job]:
    """Pair each image with its height files and outputs. No output is an input or another output.

    Args:
        sources: Image files and directories.
        heights: None if the model takes no heights.
        targets: The outputs, each with the path of a directory or a file. If the first is a file,
            the images are joined.
        protected: Further input files.
    """
    images = find_images(sources, [target.path for target in targets])
    if not images:
        raise InputError("There are no images to map. Pass at least one file or directory.")
    if heights and len(sources) == 1 and sources[0].is_dir():
        heights.log_unpaired_files(images)
    jobs = [_plan_scene(*item, len(images), heights, band_indexes) for item in images.items()]
    inputs = [*protected, *(path for job in jobs for path in job.scene.paths)]
    if len(jobs) > 1 and targets[0].is_file_path():
        jobs = [_join_tiles(jobs, targets[0].path.stem)]
    else:
        jobs = _link_adjacent_tiles(jobs)
    job_count = len(jobs)
    if area_path:
        jobs = _crop_to_area(jobs, area_path)
    for index, job in enumerate(jobs):
        outputs = [_resolve_output(target, job.scene.name, job_count) for target in targets]
        paths = [output.path for output in outputs if overwrite and output.path.exists()]
        versions = {path: _get_version(path) for path in paths}
        jobs[index] = replace(
            job, outputs=outputs, overwrite=overwrite, replaceable_versions=versions
        )
    output_paths = [path for job in jobs for output in job.outputs for path in output.list_paths()]
    if any(path.exists() for path in output_paths):  # Listing source files opens each raster.
        inputs += list_source_files(inputs)
    # Each job checks its own existing files, so that one of them does not stop the other scenes.
    check_outputs(output_paths, inputs, overwrite=True)
    return jobs


def group_jobs(jobs: Sequence[Job]) -> list[list[Job]]:
    """Return the batches that ranks share. Nearby tiles of a mosaic form one batch."""
    batches: dict[object, list[Job]] = defaultdict(list)
    for index, job in enumerate(jobs):
        key: object = index
        if job.region:
            mosaic, _, window = job.region
            key = mosaic, window.row_off // _BATCH_SIDE, window.col_off // _BATCH_SIDE
        batches[key].append(job)
    return list(batches.values())


def _plan_scene(
    name: str,
    image: Path,
    image_count: int,
    heights: HeightSources | None,
    band_indexes: tuple[int, ...] | None,
) -> Job:
    scene, grid = Scene(name, image), None
    try:
        with open_raster(image) as raster:
            grid = RasterGrid.from_raster(raster)
        scene = heights.build_scene(name, image, image_count) if heights else scene
    except InputError as error:
        return Job(scene, error=error, grid=grid)
    return Job(replace(scene, band_indexes=band_indexes), grid=grid)


def _build_mosaic(jobs: Sequence[Job], windows: Sequence[Window]) -> Mosaic:
    grids = [job.grid for job in jobs if job.grid]
    image = jobs[0].scene.image
    name = str(image).rpartition("/")[0] if is_url(image) else str(image.parent.absolute())
    grid, windows = build_joined_grid(name, grids[0], windows)
    return Mosaic(grid, list(map(Tile, (job.scene for job in jobs), grids, windows)))


def _join_tiles(jobs: Sequence[Job], name: str) -> Job:
    if error := next((job.error for job in jobs if job.error), None):
        raise error
    mosaic = _build_mosaic(jobs, locate_joined_tiles([job.grid for job in jobs if job.grid]))
    region = Region(mosaic, None, get_full_window(mosaic.grid.shape))
    scene, tiles = Scene(name, Path(mosaic.grid.name)), [job.scene for job in jobs]
    return Job(scene, grid=mosaic.grid, region=region, tiles=tiles)


def _link_adjacent_tiles(jobs: Sequence[Job]) -> list[Job]:
    """Give a region to each tile that has neighbours in its own directory."""
    directories: dict[Path, list[tuple[int, RasterGrid]]] = defaultdict(list)
    for index, job in enumerate(jobs):
        if job.grid and not job.error:
            directories[job.scene.image.parent].append((index, job.grid))
    jobs = list(jobs)
    for entries in directories.values():
        for windows in find_adjacent_tiles([grid for _, grid in entries]):
            indices = [entries[position][0] for position in windows]
            mosaic = _build_mosaic([jobs[index] for index in indices], [*windows.values()])
            logger.info(
                "%d tiles in %s are adjacent, and are mapped as one survey.",
                len(indices),
                mosaic.grid.name,
            )
            for index, tile in zip(indices, mosaic.tiles, strict=True):
                jobs[index] = replace(jobs[index], region=Region(mosaic, None, tile.window))
        separate_names = [grid.name for index, grid in entries if not jobs[index].region]
        if 0 < len(separate_names) < len(entries):
            logger.warning(
                "%d of the images, such as %s, are mapped without their neighbours, because they "
                "are on another pixel grid, overlap another image or touch none.",
                len(separate_names),
                separate_names[0],
            )
    return jobs


def _crop_to_area(jobs: Sequence[Job], path: Path) -> list[Job]:
    """Omit the jobs that the area misses, and raise if that leaves none."""
    areas: dict[Mosaic, Area] = {}
    missed_paths = []

    def crop_job(job: Job, grid: RasterGrid) -> Iterator[Job]:
        window = get_full_window(grid.shape)
        mosaic = job.region.mosaic if job.region else Mosaic(grid, [Tile(job.scene, grid, window)])
        if mosaic not in areas:
            areas[mosaic] = Area(path, mosaic.grid)
        window = areas[mosaic].crop_window(job.region.window if job.region else window)
        if window is None:
            missed_paths.append(job.scene.image)
        elif job.error:
            yield job
        elif tiles := mosaic.list_tiles(window):
            region = Region(mosaic, areas[mosaic], window)
            scenes = [tile.scene for tile in tiles] if job.tiles else ()
            yield replace(job, grid=mosaic.grid.crop(window), region=region, tiles=scenes)

    cropped_jobs: list[Job] = []
    for job in jobs:
        try:
            cropped_jobs += crop_job(job, job.grid) if job.grid else [job]
        except InputError as error:
            cropped_jobs.append(replace(job, error=error, region=None))
    if not cropped_jobs:
        reason = next(iter(areas.values())).build_overlap_error().reason
        raise FileError(path, reason + " It misses every other image too." * (len(areas) > 1))
    for note in describe_skipped_files(missed_paths, f"as {path} does not cover them"):
        logger.info(note)
    return cropped_jobs


def _get_version(path: Path) -> tuple[int, int]:
    return (stat := path.stat()).st_ino, stat.st_mtime_ns


def _resolve_output(target: Output, scene_name: str, scene_count: int) -> Output:
    if not target.is_file_path():
        return replace(target, path=target.path / target.get_file_name(scene_name))
    if scene_count > 1:
        raise FileError(
            target.path,
            f"must be a directory, because there are {scene_count} maps. To join the images, "
            "give --out a file name too.",
        )
    return target
