"""Scoring finished maps against a raster, polygons or sample points."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_diff.errors import FileError, InputError
from mmseg_diff.evaluation.area_estimates import estimate_areas
from mmseg_diff.evaluation.scores import build_report
from mmseg_diff.files import PathLike
from mmseg_diff.geo.labels.polygons import VECTOR_SUFFIXES
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.raster.io import open_raster
from mmseg_diff.geo.raster.sources import list_source_files
from mmseg_diff.geo.scene import limit_block_cache
from mmseg_diff.scoring.counting import SceneCounts, Thumbnails, count_pixels, count_points
from mmseg_diff.scoring.layers import adopt_background, survey_layer
from mmseg_diff.scoring.matching import ClassMatch, has_class_names, match_classes
from mmseg_diff.scoring.outputs import ScoreOutputs
from mmseg_diff.scoring.pairs import ScenePair, find_data_file, list_scene_pairs
from mmseg_diff.scoring.points import SamplePoints, read_points

logger = logging.getLogger(__name__)

_MAX_PICTURED_SCENES = 4

type _SceneCounter = Callable[[ScenePair], tuple[SceneCounts, Thumbnails, list[str]]]


@limit_block_cache()
def score(
    map: PathLike,
    reference: PathLike,
    out: PathLike,
    classes: PathLike | None = None,
    map_classes: PathLike | None = None,
    attribute: str | None = None,
    crs: str | None = None,
    area: PathLike | None = None,
    exclude: Sequence[str] = (),
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score maps, write the results in the directory ``out``, and return those of ``metrics.json``.

    Args:
        map: A raster, a polygon file, or a directory of rasters.
        reference: A raster, polygons, sample points, or a directory of files named as the maps.
        classes: The reference's class table. The default is the ``classes.csv`` beside it or in
            its data directory.
        map_classes: The map's class table, which overrides the names in the map.
        attribute: The attribute of the polygons or points that holds the class.
        crs: The CRS of the sample points. Columns named x and y default to the map's.
        area: Polygons outside which nothing is scored. The default is the data directory's
            ``labelled_area`` file, unless the reference is points.
        exclude: Classes to leave out of ``mIoU`` and ``mF1``.
        overwrite: Replace files in ``out`` that ``score`` did not write.
    """
    reference_path = Path(reference)
    pairs = list_scene_pairs(Path(map), reference_path)
    map_paths, reference_paths = [p.map for p in pairs], [p.reference for p in pairs]
    table, map_table, area_path = (Path(p) if p else None for p in (classes, map_classes, area))
    default_table = find_data_file(reference_path, "classes", (".csv",))
    point_table = read_points(reference_path, crs)
    if not (area_path or point_table) and (
        area_path := find_data_file(reference_path, "labelled_area", VECTOR_SUFFIXES)
    ):
        logger.info(f"Only the ground inside {area_path} is scored.")
    inputs = [*map_paths, *reference_paths, table or default_table, map_table, area_path]
    outputs = ScoreOutputs(Path(out), list_source_files(inputs), bool(point_table), overwrite)

    map_layer = survey_layer(map_paths, map_table, attribute=None if point_table else attribute)
    points = None
    count_scene: _SceneCounter
    if point_table:
        prefers_names = has_class_names(map_layer)
        points = SamplePoints(
            reference_path, point_table, table or default_table, attribute, prefers_names
        )
        reference_layer = points.layer
        count_scene = partial(count_points, map_layer=map_layer, points=points, area=area_path)
    else:
        reference_layer = survey_layer(reference_paths, table, default_table, attribute)
        reference_layer = adopt_background(reference_layer, map_layer)
        count_scene = partial(
            count_pixels, map_layer=map_layer, reference_layer=reference_layer, area=area_path
        )
    scenes, thumbnails = _count_scenes(pairs, count_scene)
    counts = np.sum([scene.counts for scene in scenes.values()], axis=0)
    _check_coverage(counts, pairs[0], points)
    match = match_classes(map_layer, reference_layer, counts)

    excluded = [exclude] if isinstance(exclude, str) else exclude
    if not set(excluded) < set(match.classes):
        raise InputError(f"--exclude is {list(excluded)}. Name only some of {match.classes}.")
    confusions = {name: match.build_confusion(scene.counts) for name, scene in scenes.items()}
    if not any(confusion.any() for confusion in confusions.values()):
        raise FileError(map, "has only ignored classes where it has a reference. Check the tables.")
    protocol = {
        "dataset": reference_path.resolve().name,
        "split": "all",
        "labels": "points" if points else "full",
    }
    report = build_report(list(confusions.items()), match.classes, excluded, protocol)
    if points:
        report["estimates"] = _estimate_areas(report, list(scenes.values()), match)
    pairs.sort(key=lambda pair: confusions[pair.name].trace() - confusions[pair.name].sum())
    pictured_scenes = {
        pair.name: thumbnails.get(pair.name) or count_scene(pair)[1]
        for pair in pairs[:_MAX_PICTURED_SCENES]
    }
    outputs.write(report, match, pictured_scenes)
    return report


def _count_scenes(
    pairs: Sequence[ScenePair], count_scene: _SceneCounter
) -> tuple[dict[str, SceneCounts], dict[str, Thumbnails]]:
    """Only the first scenes' thumbnails are kept, which bounds the memory."""
    scenes, notes = {}, []
    thumbnails: dict[str, Thumbnails] = {}
    for pair in pairs:
        scenes[pair.name], scene_thumbnails, scene_notes = count_scene(pair)
        notes += scene_notes
        if len(thumbnails) < _MAX_PICTURED_SCENES:
            thumbnails[pair.name] = scene_thumbnails
    for note in dict.fromkeys(notes):
        logger.warning(note)
    return scenes, thumbnails


def _check_coverage(counts: np.ndarray, pair: ScenePair, points: SamplePoints | None) -> None:
    """Raise if nothing can be scored, and report labelled pixels or points that cannot be."""
    if points and not counts.any():
        with open_raster(pair.map) as grid:
            raise points.build_overlap_error(grid)
    if not (scored_count := counts[:-1, :-1].sum()):
        raise FileError(
            pair.reference,
            f"has no label where {pair.map} has a class. Check that the two belong together.",
        )
    labelled_count = np.count_nonzero(points.classes != IGNORE) if points else counts[:-1].sum()
    if scored_count > labelled_count:
        logger.warning("The maps overlap, so some points and areas count twice. Mosaic them first.")
    elif scored_count < labelled_count:
        logger.warning(
            f"{labelled_count - scored_count:,} of the {labelled_count:,} labelled "
            f"{'points' if points else 'pixels'} are not scored, since the map has no class "
            "there or they lie outside the scored area."
        )


def _estimate_areas(
    report: dict[str, Any], scenes: Sequence[SceneCounts], match: ClassMatch
) -> dict[str, Any]:
    if len({scene.has_scale for scene in scenes}) > 1:
        raise InputError("Only some of the maps have a CRS. Assign one to each with gdal_edit.")
    areas = np.sum([scene.areas for scene in scenes], axis=0)
    mapped_areas = np.bincount(match.map_table[: len(areas)], areas, 256)[: len(match.classes)]
    estimates = estimate_areas(np.array(report["confusion"]), mapped_areas, match.classes)
    for name, row in estimates["per_class"].items():
        if row["mapped_area"] and not row["points"]:
            share = row["mapped_area"] / mapped_areas.sum()
            logger.warning(
                f"No point lies in the map's {name!r}, so the estimates leave out that "
                f"{share:.1%} of the map. Add points there."
            )
        elif row["points"] == 1:
            logger.warning(
                f"Only one point lies in the map's {name!r}, so the intervals assume the largest "
                "possible variance for it. Add points there."
            )
    return {"area_unit": "ha" if scenes[0].has_scale else "px", **estimates}
