"""The picture of one window's class probabilities after each stage of the recursion."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from rasterio.windows import Window
from torch import nn

from mmseg_diff.engine.model_file import load_model
from mmseg_diff.errors import FileError
from mmseg_diff.files import PathLike, check_outputs
from mmseg_diff.geo.raster.scale import measure_magnification
from mmseg_diff.geo.scene import SceneReader
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.writers import pictures
from mmseg_diff.models.segmentors.diffusion import DiffusionSegmentor
from mmseg_diff.tiling.rescale import (
    Magnification,
    ReadArray,
    Resampler,
    magnify_shape,
    shift_slice,
)

PICTURE_KIND = "denoising strip"

_MAX_STAGE_PANELS = 7


def has_denoising_stages(model: nn.Module) -> bool:
    """Return whether ``model`` runs more than one stage, which the one-pass control does not."""
    return isinstance(model, DiffusionSegmentor) and len(model.decode_head.list_stages()) > 1


def read_centre_window(
    model: DiffusionSegmentor,
    read: ReadArray,
    shape: Sequence[int],
    magnification: Magnification | None,
) -> np.ndarray:
    """Read one training window from the centre of a scene, at the model's pixel size."""
    model_shape = magnify_shape(shape, magnification)
    rows, columns = (
        slice(max((length - side) // 2, 0), min((length + side) // 2, length))
        for length, side in zip(model_shape, model.window_size.tolist(), strict=True)
    )
    if magnification is None:
        return read(rows, columns)
    return Resampler(shape, model_shape, model.bands.channels).read_averages(read, rows, columns)


def read_scene_centre(model: DiffusionSegmentor, reader: SceneReader) -> np.ndarray:
    region = reader.region

    def read_pixels(rows: slice, columns: slice) -> np.ndarray:
        slices = shift_slice(rows, region.row_off), shift_slice(columns, region.col_off)
        return reader.read(Window.from_slices(*slices))

    magnification = measure_magnification(reader.image.raster, reader.bands.pixel_metres)
    return read_centre_window(model, read_pixels, (region.height, region.width), magnification)


@torch.no_grad()
def draw_denoising_panels(
    model: DiffusionSegmentor, pixels: np.ndarray, palette: Sequence[Sequence[int]]
) -> pictures.Panels:
    """Draw a window and up to seven of its stages, with colours blended by probability.

    Args:
        pixels: One (channels, H, W) window in its own units, with NaN as nodata.
    """
    head, (height, width) = model.decode_head, pixels.shape[1:]
    inputs = torch.from_numpy(pixels)[None].float().to(model.device)
    stage_count = len(head.list_stages())
    shown_indices = np.linspace(0, stage_count - 1, _MAX_STAGE_PANELS).round()
    panels = [("Image", pictures.render_image(pixels[: model.bands.optical]))]

    def add_panel(caption: str, probabilities: torch.Tensor, stride: int) -> None:
        blended = np.einsum("chw,ck->hwk", probabilities[0].float().cpu().numpy(), palette)
        picture = pictures.enlarge_picture(blended.round().clip(0, 255).astype(np.uint8), stride)
        picture = picture[:height, :width]  # The model pads its input.
        picture[np.isnan(pixels[0])] = 0
        panels.append((caption, picture))

    # Parts that were compiled for a test's batches would compile again for this window.
    with torch.compiler.set_stance("force_eager"):
        for index, (stage, probabilities) in enumerate(model.sample_trajectory(inputs)):
            if index in shown_indices:
                stride = head.strides[stage.scale]
                caption = f"Stage {index + 1}: t = {stage.noise_level:.2f}, stride {stride}"
                add_panel(caption, probabilities, stride)
        if head.refiner is not None:
            add_panel("Refined", model(inputs).softmax(1), 1)
    return panels


def draw_denoising_strip(
    model: DiffusionSegmentor,
    pixels: np.ndarray,
    scene_name: str,
    classes: Sequence[str],
    palette: Sequence[Sequence[int]],
) -> np.ndarray:
    """Return :func:`draw_denoising_panels` as one picture, with a title and a key."""
    panels = draw_denoising_panels(model, pixels, palette)
    title = f"{scene_name}: class probabilities after each stage (t is the noise level)"
    key = list(zip(classes, palette, strict=True))
    if np.isnan(pixels[0]).any():
        key.append(("no data", (0, 0, 0)))
    return pictures.compose_figure(title, panels, key, column_count=5)


def write_denoising_strip(
    checkpoint: PathLike,
    image: PathLike,
    out: PathLike,
    dsm: PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the denoising strip of the centre of ``image`` to ``out``, and return that path.

    Args:
        dsm: The image's heights, for a model that was trained with them.
        overwrite: Replace ``out`` even if it is not an earlier strip.
    """
    output_path = Path(out)
    if output_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise FileError(out, "is not a picture's name. End it with .png or .jpg.")
    check_outputs(
        [output_path],
        [checkpoint, image, dsm],
        overwrite,
        lambda path: pictures.is_own_picture(path, PICTURE_KIND),
    )
    trained_model = load_model(Path(checkpoint), "cuda" if torch.cuda.is_available() else "cpu")
    model, legend = trained_model.segmentor, trained_model.inputs.legend
    if not isinstance(model, DiffusionSegmentor):
        raise FileError(checkpoint, "has no denoising stages. Pass a DiffusionSegmentor's model.")
    assert legend is not None
    bands = trained_model.inputs.bands
    scene = Scene(
        Path(image).stem,
        Path(image),
        Path(dsm) if dsm else None,
        without_height=bands.height_optional and not dsm,
    )
    reader = SceneReader(scene, bands)
    reader.check_ranges()
    pixels = read_scene_centre(model, reader)
    strip = draw_denoising_strip(model, pixels, scene.name, legend.classes, legend.palette)
    pictures.save_picture(strip, output_path, PICTURE_KIND)
    return output_path
