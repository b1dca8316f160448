"""Running a list of jobs: large scenes sequentially on all cores, and small scenes in parallel."""

import json
import logging
import multiprocessing
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from math import prod
from typing import Any

import rasterio
import torch
from torch.utils.data import DataLoader

from mmseg_diff.cores import count_rank_cores
from mmseg_diff.errors import FileError, InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.raster.grid import RasterGrid
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.raster.urls import is_url
from mmseg_diff.mapping.guidance_files import GuidanceFiles
from mmseg_diff.mapping.guided_scene import GuidedScene
from mmseg_diff.mapping.outputs import MappedScene, Output
from mmseg_diff.mapping.plan import AREAS_TAG, HEIGHT_GAP_TAG, Job
from mmseg_diff.mapping.regions import PendingRegion, RegionMapper, compute_bounds
from mmseg_diff.mapping.reruns import claim_pending_outputs, list_pending_outputs
from mmseg_diff.mapping.results import JobResult, build_failure
from mmseg_diff.mapping.scene_batches import (
    LoadedScene,
    group_indices,
    list_batch_sizes,
    predict_batch,
)
from mmseg_diff.mapping.signatures import JobSignatures
from mmseg_diff.mapping.stream import (
    SMALL_SCENE_PIXEL_COUNT,
    build_height_tags,
    iterate_model_blocks,
    open_scene,
    write_outputs,
)
from mmseg_diff.mapping.vector_outputs import Changes
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.tuning.compilation import compile_for_shapes
from mmseg_diff.tiling.rescale import magnify_shape

logger = logging.getLogger(__name__)

type _Writer = Callable[[MappedScene, Sequence[Output]], None]

_GDAL_CACHE_BYTES = 96 << 20  # GDAL's default is 5% of the machine's memory.
_MIN_SCENES_PER_WORKER = 8
_MAX_QUEUED_TILES = 32


@dataclass(frozen=True)
class Mapper:
    """Maps scenes with one model. ``settings`` and the input files form the output signature."""

    predictor: WindowPredictor
    bands: Bands
    legend: Legend
    settings: Any
    guidance: GuidanceFiles

    @cached_property
    def _signatures(self) -> JobSignatures:
        return JobSignatures(self.settings, self.guidance)

    def run(
        self, batches: Sequence[Sequence[Job]], progress: Callable[[float], None]
    ) -> Iterator[JobResult]:
        """Yield each job's result or error. ``progress`` gets the completed fraction of pixels."""
        jobs = [batch[0] for batch in batches if not batch[0].region]
        pending_shapes = [self._get_pending_shapes(job) for job in jobs]
        shapes, model_shapes = zip(*pending_shapes, strict=True) if jobs else ((), ())
        pending_grids = (job.grid for batch in batches for job in batch if _may_be_pending(job))
        total_pixels = max(sum(prod(grid.shape) for grid in pending_grids if grid), 1)
        completed_pixels = 0

        def report_progress(pixel_count: int) -> None:
            nonlocal completed_pixels
            completed_pixels += pixel_count
            progress(min(completed_pixels / total_pixels, 1))

        small_job_indices = [
            index
            for index, shape in enumerate(model_shapes)
            # Network connections are not fork-safe.
            if prod(shape) < SMALL_SCENE_PIXEL_COUNT
            and not any(map(is_url, jobs[index].scene.paths))
        ]
        worker_count = min(
            self._get_max_worker_count(), len(small_job_indices) // _MIN_SCENES_PER_WORKER
        )
        parallel_job_indices = small_job_indices if worker_count > 1 else []
        sequential_job_indices = sorted(set(range(len(jobs))) - set(parallel_job_indices))
        region_batches = [batch for batch in batches if batch[0].region]
        is_guided = bool(self.guidance.list_paths())
        batch_sizes = list_batch_sizes(
            self.predictor,
            [None if is_guided or a != b else a for a, b in pending_shapes],
        )
        groups = list(group_indices(sequential_job_indices, batch_sizes))
        compile_for_shapes(
            self.predictor,
            [model_shapes[index] for index in sequential_job_indices]
            + self._list_mosaic_shapes(region_batches),
            max(map(len, groups), default=1),
        )
        core_count = count_rank_cores()
        for batch in region_batches:
            yield from self._run_regions(batch, core_count, report_progress)
        for group in groups:
            with _configure_gdal(core_count if len(group) == 1 else 1):
                results = self._run_jobs([jobs[i] for i in group], report_progress, logger.warning)
            yield from results
        if parallel_job_indices:
            max_size = -(-len(parallel_job_indices) // worker_count)
            job_groups: Any = [
                [jobs[index] for index in group]
                for group in group_indices(parallel_job_indices, batch_sizes, max_size)
            ]
            # DataLoader forks, gives each worker one thread, and detects dead workers.
            options: Any = {"collate_fn": self._run_in_worker, "multiprocessing_context": "fork"}
            loader = DataLoader(job_groups, None, num_workers=worker_count, **options)
            for index, result in zip(
                parallel_job_indices, chain.from_iterable(loader), strict=True
            ):
                for note in result.notes:
                    logger.warning(note)
                report_progress(prod(shapes[index]))
                yield result

    def _get_max_worker_count(self) -> int:
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        is_eager = self.predictor.model.compile_choice is not True
        on_cpu = self.predictor.model.device.type == "cpu"
        return torch.get_num_threads() if can_fork and is_eager and on_cpu else 1

    def _get_pending_shapes(self, job: Job) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the shape that is still to map, in the file's pixels and in the model's."""
        if job.grid and _may_be_pending(job):
            return job.grid.shape, self._get_model_shape(job.grid)
        return (0, 0), (0, 0)

    def _get_model_shape(self, grid: RasterGrid) -> tuple[int, int]:
        with suppress(InputError):  # The job reports it.
            return magnify_shape(grid.shape, measure_magnification(grid, self.bands.pixel_metres))
        return 0, 0

    def _list_mosaic_shapes(self, batches: Sequence[Sequence[Job]]) -> list[tuple[int, int]]:
        """Return the model's shape of each mosaic of which at least half is still to map."""
        pixel_counts: Counter[RasterGrid] = Counter()
        for job in chain.from_iterable(batches):
            if job.region and job.grid and _may_be_pending(job):
                pixel_counts[job.region.mosaic.grid] += prod(job.grid.shape)
        grids = [grid for grid, count in pixel_counts.items() if 2 * count >= prod(grid.shape)]
        return list(map(self._get_model_shape, grids))

    def _run_in_worker(self, jobs: Sequence[Job]) -> list[JobResult]:
        """Use one GDAL thread and defer warnings: thread pools and locks are not fork-safe."""
        notes: list[str] = []
        with _configure_gdal(1):
            results = self._run_jobs(jobs, lambda pixel_count: None, notes.append)
        results[0].notes = notes
        return results

    def _run_jobs(
        self,
        jobs: Sequence[Job],
        report_progress: Callable[[int], None],
        warn: Callable[[str], None],
    ) -> list[JobResult]:
        """Run one job, or several whose scenes share a batch."""
        scenes: dict[int, LoadedScene] = {}
        if len(jobs) > 1:
            scenes = self._predict_together(jobs, warn)
        results = []
        for index, job in enumerate(jobs):
            write: _Writer = partial(self._write_scene, job, report_progress, warn)
            if scene := scenes.get(index):
                write = scene.write
                report_progress(prod(scene.pixels.shape[1:]))
            results.append(self._run_job(job, write))
        return results

    def _predict_together(
        self, jobs: Sequence[Job], warn: Callable[[str], None]
    ) -> dict[int, LoadedScene]:
        """Omit each scene that fails here. It then runs alone, which reports its own error."""
        scenes, notes = {}, []
        for index, job in enumerate(jobs):
            if job.error or not _may_be_pending(job):
                continue
            with suppress(Exception):
                scene_notes: list[str] = []
                reader = open_scene(job.scene, self.bands, scene_notes.append)
                signature = self._signatures.compute_signature(job, reader.list_rasters())
                if list_pending_outputs(job, signature):
                    scenes[index] = LoadedScene(reader)
                    notes += scene_notes
        try:
            predict_batch(self.predictor, [*scenes.values()])
        except Exception:
            return {}
        for note in notes:
            warn(note)
        return scenes

    def _compute_signature(self, job: Job) -> str:
        return self._signatures.compute_signature(job)

    def _run_job(self, job: Job, write: _Writer) -> JobResult:
        if job.error:
            return JobResult(job, error=job.error)
        try:
            return self._publish(job, self._compute_signature(job), write)
        except Exception as error:
            return build_failure(job, error)

    def _publish(self, job: Job, signature: str, write: _Writer) -> JobResult:
        """Call ``write`` for the outputs that are not finished, while holding their locks."""
        with claim_pending_outputs(job, signature, self.legend) as outputs:
            scene = MappedScene(job.grid, self.bands, self.legend, job.map_path, {}, signature)
            if outputs:
                write(scene, outputs)
            tags = scene.tags
            if job.outputs[0] not in outputs:
                with open_raster(job.map_path.absolute()) as class_map:
                    tags = class_map.tags()
        areas, gap_fraction = json.loads(tags[AREAS_TAG]), tags.get(HEIGHT_GAP_TAG, 0)
        return JobResult(job, [output.path for output in outputs], None, areas, float(gap_fraction))

    def _run_regions(
        self, batch: Sequence[Job], core_count: int, report_progress: Callable[[int], None]
    ) -> Iterator[JobResult]:
        """Map regions of one mosaic in a single pass of the model."""
        pending = []
        with _configure_gdal(core_count), ThreadPoolExecutor(core_count) as writers:
            for job in batch:
                assert job.region is not None
                try:
                    if outputs := list_pending_outputs(job, self._compute_signature(job)):
                        pending.append(PendingRegion(job, job.region, outputs))
                        continue
                    result = self._run_job(job, _refuse_deleted_outputs)
                except Exception as error:
                    result = build_failure(job, error)
                yield result
            unfinished_jobs = {position: item.job for position, item in enumerate(pending)}
            futures: deque[Future[JobResult]] = deque()
            try:
                for position, write, is_loaded in self._iterate_writers(
                    batch, pending, report_progress
                ):
                    job = unfinished_jobs.pop(position)
                    if is_loaded:
                        futures.append(writers.submit(self._run_job, job, write))
                    else:
                        yield self._run_job(job, write)
                    while futures and (futures[0].done() or len(futures) > _MAX_QUEUED_TILES):
                        yield futures.popleft().result()
            except Exception as error:
                yield from [build_failure(job, error) for job in unfinished_jobs.values()]
            yield from (future.result() for future in futures)

    def _iterate_writers(
        self,
        batch: Sequence[Job],
        pending: Sequence[PendingRegion],
        report_progress: Callable[[int], None],
    ) -> Iterator[tuple[int, _Writer, bool]]:
        """Yield each position, its writer, and whether that may run on another thread."""
        if not pending:
            return
        bounds = compute_bounds(batch)
        regions = RegionMapper(self.predictor, self.bands, self.guidance, pending, bounds)
        for position, blocks in regions.iterate_regions(report_progress):
            yield (
                position,
                partial(regions.write_region, position, blocks),
                isinstance(blocks, list),
            )

    def _write_scene(
        self,
        job: Job,
        report_progress: Callable[[int], None],
        warn: Callable[[str], None],
        scene: MappedScene,
        outputs: Sequence[Output],
    ) -> None:
        reader = open_scene(job.scene, self.bands, warn)
        scene.tags.update(build_height_tags(reader))
        prior = self.guidance.open_prior(job.scene, scene.image, warn)
        if not (marks := self.guidance.list_marks(scene.image)) and not prior:
            blocks = iterate_model_blocks(self.predictor, reader)
            return write_outputs(blocks, scene, outputs, report_progress)
        (directory := outputs[0].path.parent).mkdir(parents=True, exist_ok=True)
        guided = GuidedScene(self.predictor, reader, directory, prior, report_progress, warn)
        with closing(guided):
            for mark in marks:
                guided.add_mark(mark)
            with_changes = any(isinstance(output, Changes) for output in outputs)
            write_outputs(guided.iterate_blocks(with_changes=with_changes), scene, outputs)


def _configure_gdal(thread_count: int) -> rasterio.Env:
    return rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES, GDAL_NUM_THREADS=str(thread_count))


def _may_be_pending(job: Job) -> bool:
    return job.overwrite or not all(output.path.exists() for output in job.outputs)


def _refuse_deleted_outputs(scene: MappedScene, outputs: Sequence[Output]) -> None:
    raise FileError(outputs[0].path, "was deleted while the job ran. Run it again.")
