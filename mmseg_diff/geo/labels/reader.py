"""A scene's labels, from a raster or from polygons."""

from rasterio.io import DatasetReader

from mmseg_diff.errors import FileError
from mmseg_diff.geo.labels.polygon_grid import LabelledArea
from mmseg_diff.geo.labels.polygons import PolygonLabels, is_vector_file
from mmseg_diff.geo.labels.rasters import RasterLabels
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.scene_files import Scene


def open_labels(
    scene: Scene, image: DatasetReader, legend: Legend | None
) -> RasterLabels | PolygonLabels:
    if scene.label is None or legend is None:
        raise FileError(scene.image, "has no label. Add one of the same name, or remove it.")
    area = LabelledArea(scene.labelled_area, image) if scene.labelled_area else None
    if is_vector_file(scene.label):
        return PolygonLabels(scene.label, image, legend, scene.shared_label, area)
    return RasterLabels(scene.label, image, legend, scene.same_grid, scene.shared_label, area)
