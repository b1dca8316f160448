"""The first and last pipeline steps, which load pixels and pack them into a sample."""

from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmseg.datasets.transforms import PackSegInputs
from mmseg.registry import TRANSFORMS
from rasterio.windows import Window

from mmseg_diff import registry
from mmseg_diff.config_values import build_from_config
from mmseg_diff.errors import InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.height import height_of_array
from mmseg_diff.geo.legend import IGNORE, UNKNOWN
from mmseg_diff.geo.raster.io import read_bands
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.pairing import find_height_file
from mmseg_diff.limits import check_in_memory_size


def build_results(pixels: np.ndarray, bands: Bands) -> dict[str, Any]:
    """Return mmseg's keys for (channels, H, W) pixels. ``img`` is an (H, W, channels) view."""
    nodata = np.isnan(pixels[0])
    return {
        "img": pixels.transpose(1, 2, 0),
        "img_shape": nodata.shape,
        "ori_shape": nodata.shape,
        "nodata": nodata if nodata.any() else None,
        "bands": bands,
    }


def read_labels(reader: SceneReader, window: Window) -> np.ndarray:
    """Return class indices, with unknown codes ignored. A teacher's labels take precedence."""
    scene = reader.scene
    if scene.label is None:
        labels = np.full((window.height, window.width), IGNORE, np.uint8)
    else:
        labels = reader.labels.read(window)
        labels[labels == UNKNOWN] = IGNORE
    if scene.pseudo_label:
        pseudo_labels = read_bands(reader.pseudo_labels, 1, window=window)
        np.copyto(labels, pseudo_labels, where=pseudo_labels != IGNORE)
    return labels


def read_results(reader: SceneReader, window: Window) -> dict[str, Any]:
    """Return a pipeline's input for a window, with the factors that the model resamples it by."""
    magnification = measure_magnification(reader.image.raster, reader.bands.pixel_metres)
    labels = None if reader.legend is None else read_labels(reader, window)
    results = build_scene_results(reader, reader.read(window), labels)
    return {**results, "magnification": magnification}


def build_scene_results(
    reader: SceneReader, pixels: np.ndarray, labels: np.ndarray | None
) -> dict[str, Any]:
    """Add the scene's names to :func:`build_results`, and ``labels`` with nodata ignored."""
    results = build_results(pixels, reader.bands)
    if labels is not None:
        if results["nodata"] is not None:
            labels[results["nodata"]] = IGNORE
        results["gt_seg_map"] = labels
    return {**results, "name": reader.scene.name, "img_path": str(reader.scene.image)}


# mmseg's inference tools look for the first name and rewrite it to one of the others.
@registry.TRANSFORMS.register_module(
    ["LoadImageFromFile", "LoadImageFromNDArray", "InferencerLoader"]
)
class LoadScene(BaseTransform):
    """Reads what ``inference_model`` and ``MMSegInferencer`` pass, as training read its files.

    A path finds its DSM in the sibling ``dsm`` directory. An array is (H, W, bands) in file order,
    so RGB and not BGR, with the DSM as its last band. Our data sets' items pass through.
    """

    def __init__(self, bands: dict[str, Any]) -> None:
        self.bands = build_from_config(Bands, bands, "bands")

    def transform(self, results: Any) -> dict[str, Any]:
        if not isinstance(results, dict):
            results = {"img" if isinstance(results, np.ndarray) else "img_path": results}
        if "bands" in results:
            return results
        source = results["img"] if "img" in results else results["img_path"]
        if isinstance(source, np.ndarray):
            return {
                "img_path": None,
                **results,
                **build_results(self._convert_array(source), self.bands),
            }
        path = Path(source)
        kinds = ("dsm", "dtm") if self.bands.height else ()
        heights: Any = {kind: find_height_file(path, path.stem, None, kind) for kind in kinds}
        reader = SceneReader(Scene(path.stem, path, **heights), self.bands)
        check_in_memory_size(path, reader.region.height * reader.region.width)
        reader.check_ranges()
        return {**results, **read_results(reader, reader.region), "img_path": source}

    def _convert_array(self, image: np.ndarray) -> np.ndarray:
        pixels = np.atleast_3d(image).transpose(2, 0, 1).astype(np.float32, order="C")
        if len(pixels) != self.bands.channels:
            raise InputError(
                f"The array has the shape {image.shape}, but the model expects (height, width, "
                f"{self.bands.channels}){', with the DSM last' * bool(self.bands.height)}."
            )
        if self.bands.height:
            pixels[-1] = height_of_array(pixels[-1], self.bands)
        return pixels


@TRANSFORMS.register_module()
class PackScene(PackSegInputs):
    """``PackSegInputs`` that keeps a scene's name, nodata and magnification, and a crop's seed."""

    def __init__(self) -> None:
        geometry_keys = ("ori_shape", "img_shape", "magnification", "flip", "flip_direction")
        super().__init__(meta_keys=("img_path", "name", "nodata", "crop_id", *geometry_keys))
