"""Scores predict's --prior, --changes and --corrections on a config's test scenes, with controls.

    python benchmarks/guidance.py CONFIG MODEL

The old maps and clicks are simulated from the labels.
"""

import argparse
import logging
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import guidance_trials as trials
import numpy as np
import pyogrio
import rasterio
import shapely
from mmseg.registry import DATASETS
from rasterio.features import rasterize
from scipy import ndimage

from mmseg_diff import apis
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.evaluation.clicks import simulate_clicks
from mmseg_diff.evaluation.scores import compute_confusion_matrix, compute_scores
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.writers.rasters import create_class_raster
from mmseg_diff.process import tune_allocator

MIN_CHANGE_PIXELS, PIXELS_PER_CLICK = 100, 50_000


def read_raster(path):
    with rasterio.open(path) as raster:
        return raster.read()


def count_changes(path, raster, is_planted):
    """Return the hits and totals of precision and recall by area, and of recall by object."""
    shapes = shapely.from_wkb(pyogrio.raw.read(path)[2])
    is_found = np.zeros(raster.shape, np.uint8)
    if len(shapes):
        rasterize(shapes, out=is_found, transform=raster.transform)
    patches, _ = ndimage.label(is_planted)
    areas, found_areas = (np.bincount(patches.ravel(), w)[1:] for w in (None, is_found.ravel()))
    is_large, hits = areas >= MIN_CHANGE_PIXELS, found_areas.sum()
    object_hits = (is_large & (found_areas >= areas / 2)).sum()
    return np.array([[hits, hits, object_hits], [is_found.sum(), areas.sum(), is_large.sum()]])


def iterate_prior_maps(model, reader, labels, log_probabilities, seed, directory, change_counts):
    for trial, (prior, is_planted) in trials.simulate_old_maps(labels, seed).items():
        prior_path, raster = directory / "prior.tif", reader.image.raster
        with create_class_raster(prior_path, raster, reader.legend) as file:
            file.write(prior, 1)
        options = {"prior": prior_path, "changes": directory / "changes.gpkg", "overwrite": True}
        apis.predict(model, reader.scene.image, directory / "map.tif", reader.scene.dsm, **options)
        if is_planted is not None and (prior != IGNORE).mean() > 0.75:
            change_counts[trial] += count_changes(options["changes"], raster, is_planted)
        yield trial, "alone", np.where(prior == IGNORE, log_probabilities.argmax(0), prior)
        yield trial, "blend", trials.blend(log_probabilities, prior)
        yield trial, "registered blend", trials.blend_registered(log_probabilities, prior)
        yield trial, "--prior", read_raster(directory / "map.tif")[0]


def iterate_click_maps(model, reader, labels, log_probabilities, latencies):
    clicks = simulate_clicks(
        log_probabilities.argmax(0), labels, round(labels.size / PIXELS_PER_CLICK)
    )
    for control in (trials.paint_discs, trials.flood_fill, trials.add_bumps):
        yield "clicks", control.__name__, control(log_probabilities, clicks)
    with apis.MapSession(model, reader.scene.image, reader.scene.dsm) as session:
        for row, column, value in clicks:
            start_time = time.perf_counter()
            session.correct(session.transform * (column + 0.5, row + 0.5), session.classes[value])
            latencies.append(1000 * (time.perf_counter() - start_time))
        yield "clicks", "--corrections", session.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config")
    parser.add_argument("model")
    options = parser.parse_args()
    tune_allocator()
    logging.getLogger("mmseg_diff").setLevel(logging.ERROR)
    dataset = DATASETS.build(load_config(options.config).test_dataloader.dataset)
    classes, latencies = dataset.metainfo["classes"], []
    confusions, change_counts = defaultdict(lambda: defaultdict(int)), defaultdict(int)
    for seed, scene in enumerate(dataset.scenes):
        reader = dataset.readers[scene]
        labels = reader.labels.read(reader.region)
        labels[labels >= len(classes)] = IGNORE
        with TemporaryDirectory() as name:
            paths = Path(name, "map.tif"), Path(name, "probabilities.tif")
            apis.predict(options.model, scene.image, paths[0], scene.dsm, probabilities=paths[1])
            log_probabilities = np.log(np.nan_to_num(read_raster(paths[1])).clip(1e-12))
            inputs = options.model, reader, labels, log_probabilities
            for trial, method, predicted in [
                ("no guidance", "model", log_probabilities.argmax(0)),
                *iterate_prior_maps(*inputs, seed, Path(name), change_counts),
                *iterate_click_maps(*inputs, latencies),
            ]:
                confusions[trial][method] += compute_confusion_matrix(
                    labels, predicted, len(classes)
                )
    for trial, methods in confusions.items():
        scores = (f"{name} {compute_scores(m, classes)['mIoU']:.1f}" for name, m in methods.items())
        print(f"mIoU, {trial}: {', '.join(scores)}")
    for trial, (hits, totals) in change_counts.items():
        precision, recall, object_recall = hits / totals
        recalls = f"recall {recall:.0%} of the area and {object_recall:.0%} of the objects"
        print(f"Changes, {trial}: precision {precision:.0%}, {recalls}")
    print(f"A click takes {np.median(latencies):.0f} ms, and at most {max(latencies):.0f} ms.")


if __name__ == "__main__":
    main()
