"""A comparison's pictures of scenes. Each is a list of captioned panels."""

from collections.abc import Sequence

from rasterio.windows import Window

from mmseg_diff.comparison.configs import ComparedConfig
from mmseg_diff.comparison.scoring import read_prediction
from mmseg_diff.geo.writers import pictures
from mmseg_diff.geo.writers.pictures import Panels


def _get_centre_window(region: Window, size: Sequence[int]) -> Window:
    height, width = min(size[0], region.height), min(size[1], region.width)
    top, left = (region.height - height) // 2, (region.width - width) // 2
    return Window(region.col_off + left, region.row_off + top, width, height)


def draw_scene_panels(compared_configs: Sequence[ComparedConfig], scene_index: int) -> Panels:
    """Draw a scene's centre: image, height, label, and each model's first map and its errors."""
    dataset = max(
        (config.test_data for config in compared_configs),
        key=lambda dataset: dataset.bands.channels,
    )
    reader = dataset.readers[dataset.scenes[scene_index]]
    window, palette = _get_centre_window(reader.region, (512, 512)), dataset.metainfo["palette"]
    pixels, ground_truth = reader.read(window), reader.labels.read(window)
    image = pictures.render_image(pixels[: dataset.bands.optical])
    panels = [("Image", image)]
    if dataset.bands.height:
        panels.append(("Height", pictures.render_height(pixels[-1], dataset.bands.height_scale)))
    panels.append(("Label", pictures.render_classes(ground_truth, palette)))
    prediction_slices = _get_centre_window(
        Window(0, 0, reader.region.width, reader.region.height), (512, 512)
    ).toslices()
    for compared_config in compared_configs:
        predicted = read_prediction(compared_config.runs[0], reader.scene)[prediction_slices]
        panels += [
            (compared_config.name, pictures.render_classes(predicted, palette)),
            (
                f"{compared_config.name}: errors",
                pictures.render_errors(predicted, ground_truth, palette),
            ),
        ]
    return panels
