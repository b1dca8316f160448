"""Inference of the bands' order, units and statistics from the training scenes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mmseg_diff.errors import FileError
from mmseg_diff.geo.band_order import RGB_NAMES, format_band_names, read_band_names
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.image import ImageReader
from mmseg_diff.geo.raster.measure import measure_pixel_size
from mmseg_diff.geo.scene_files import Scene
from mmseg_diff.geo.survey.height import survey_height
from mmseg_diff.geo.survey.sampling import map_readable_items, round_value

_SAMPLE_SIZE = 64


def survey_bands(scenes: Sequence[Scene], height: str = "auto") -> tuple[Bands, list[str]]:
    """Return the bands of ``scenes``, and a note on each inferred setting.

    Args:
        height: ``auto``, ``none``, or one of ``HEIGHT_KINDS``.
    """
    samples = _open_sample_images(scenes)
    images, excluded = [image for image, _ in samples], _choose_excluded_bands(samples)
    count = images[0].count - len(excluded)
    names, name_notes = _choose_band_names(images, excluded)
    dtype = Counter(image.dtype for image in images).most_common(1)[0][0]
    pixel_metres, size_notes = _choose_pixel_size(images)
    bands = Bands(
        [0] * count,
        [1] * count,
        dtype,
        names=names,
        pixel_metres=pixel_metres,
        excluded=excluded or None,
        applies_scaling=True,
        default_scaling=_find_common_scaling(images),
    )
    typical_images = [image for image in images if image.dtype == dtype]
    bands = _measure_statistics(typical_images, bands)
    notes = [
        f"Images have {count + len(excluded)} {dtype} band{'s' * (count + len(excluded) > 1)}.",
        *_list_encoding_notes(images),
        *name_notes,
        *size_notes,
    ]
    if excluded:
        notes.append(
            f"Band{'s' * (len(excluded) > 1)} {', '.join(map(str, excluded))} "
            f"{'are' if len(excluded) > 1 else 'is'} excluded, for holding only nodata."
        )
    bands, height_notes = survey_height(bands, scenes, height)
    return bands, [*notes, *height_notes]


def _open_sample_images(scenes: Sequence[Scene]) -> list[tuple[ImageReader, list[int]]]:
    """Return sampled images of the usual band count, each with the numbers of its empty bands."""

    def open_image(scene: Scene) -> tuple[ImageReader, list[int]]:
        image = ImageReader(scene.image)
        return image, image.list_empty_bands()

    stride = -(-len(scenes) // _SAMPLE_SIZE)
    for offset in range(stride):  # Most tiles of a thin survey are blank.
        samples = map_readable_items(open_image, scenes[offset::stride])
        count = Counter(image.count for image, _ in samples).most_common(1)[0][0]
        samples = [(image, empty_bands) for image, empty_bands in samples if image.count == count]
        if any(empty_bands or _has_data(image) for image, empty_bands in samples):
            return samples
    raise FileError(scenes[0].image, "and the other training images contain only nodata.")


def _has_data(image: ImageReader) -> bool:
    try:
        return image.sample_pixels().size > 0
    except FileError:  # The audit reports it, or else the measurement of the statistics does.
        return True


def _choose_excluded_bands(samples: list[tuple[ImageReader, list[int]]]) -> list[int]:
    """Exclude the bands that any image lacks if they are few, or else those that most lack."""
    counts = Counter(index for _, empty_bands in samples for index in empty_bands)
    if len(counts) < samples[0][0].count / 4:
        return sorted(counts)
    image_count = sum(bool(empty_bands) or _has_data(image) for image, empty_bands in samples)
    return sorted(index for index, count in counts.items() if count > image_count / 2)


def _choose_band_names(
    images: list[ImageReader], excluded: list[int]
) -> tuple[tuple[str, ...] | None, list[str]]:
    orders: Counter[tuple[str, ...]] = Counter()
    has_default_tags = False
    for image in images:
        indexes = [index for index in image.indexes if index not in excluded]
        sources = read_band_names(image.raster, indexes)
        orders.update(sources[:1])
        has_default_tags |= not sources and image.raster.colorinterp[0].name == "red"
    if set(orders) <= {RGB_NAMES}:  # GDAL gives these tags to any three bytes.
        return None, []
    names = max(orders, key=lambda order: (order[:3] == RGB_NAMES, orders[order]))
    # Pretrained encoders and files without tags have red, green and blue in that order.
    if set(RGB_NAMES) <= set(names) and (len(names) == 3 or has_default_tags):
        names = (*RGB_NAMES, *[name for name in names if name not in RGB_NAMES])
    if len(names) > 16:
        return names, ["The bands are matched by their names, which are in bands.names."]
    reordering = ", and files in another order are reordered" * (set(orders) != {names})
    return names, [f"The bands are read as {format_band_names(names)}{reordering}."]


def _find_common_scaling(images: list[ImageReader]) -> tuple[float, float] | None:
    pairs = Counter(
        (scale, offset)
        for image in images
        if image.declared_scaling is not None
        for scale, offset in image.declared_scaling.T.tolist()
    )
    return next(iter(pairs)) if len(pairs) == 1 else None


def _measure_statistics(images: list[ImageReader], bands: Bands) -> Bands:
    """Return ``bands`` with the mean and std of ``images``, holding one sample at a time."""

    def measure_moments(image: ImageReader) -> tuple[int, np.ndarray, np.ndarray] | None:
        if bands.names or bands.excluded:
            image = ImageReader(image.raster.name, bands)
            image.scaling = image.declared_scaling  # The reader's own choice needs the statistics.
        pixels = image.sample_pixels(8 if len(images) < 8 else 4)
        if not pixels.size:
            return None
        return pixels.shape[1], pixels.mean(1, dtype=float), pixels.var(1, dtype=float)

    moments = list(filter(None, map_readable_items(measure_moments, images)))
    if not moments:
        raise FileError(images[0].raster.name, "has no pixel that is valid in all of its bands.")
    counts, means, variances = map(np.array, zip(*moments, strict=True))
    mean = np.average(means, 0, counts)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
    return replace(
        bands,
        mean=[round_value(value) for value in mean],
        std=[round_value(value) for value in np.where(std > 1e-9 * np.abs(mean), std, 1)],
    )


def _choose_pixel_size(images: list[ImageReader]) -> tuple[float | None, list[str]]:
    """Return the median pixel size in metres, weighted by ground area. A tie takes the larger."""
    areas: dict[float, float] = {}
    for image in images:
        if size := measure_pixel_size(image.raster):
            size = round_value(size)
            areas[size] = areas.get(size, 0) + size**2 * image.raster.width * image.raster.height
    if not areas:
        return None, []
    sizes = sorted(areas)
    cumulative_areas = np.cumsum([areas[size] for size in sizes])
    typical_size = sizes[np.searchsorted(cumulative_areas, cumulative_areas[-1] * 0.5001)]
    if sizes[-1] < 1.1 * sizes[0]:
        return typical_size, []
    size_names = list(dict.fromkeys(f"{size:.2g}" for size in sizes))
    listed = " to ".join(size_names[:: len(size_names) - 1]) if size_names[6:] else None
    return typical_size, [
        f"Pixel sizes are mixed ({listed or ', '.join(size_names)} m). The model's is "
        f"{typical_size:g} m, which bands.pixel_metres sets."
    ]


def _list_encoding_notes(images: list[ImageReader]) -> list[str]:
    notes = []
    tags = [tag.name for tag in images[0].raster.colorinterp]
    if alpha_index := next(filter(None, (image.alpha_index for image in images)), None):
        notes.append(f"Band {alpha_index} is an alpha mask.")
    elif "alpha" in tags:
        notes.append(
            f"Band {tags.index('alpha') + 1} is tagged as alpha but contains measurements, "
            "so it is used."
        )
    if any(image.raster.dtypes[0].startswith("complex") for image in images):
        notes.append("Complex samples are read as their magnitude.")
    if any(image.declared_scaling is not None for image in images):
        notes.append("Each file's scale and offset are applied.")
    with suppress(FileError):  # The audit reports a damaged file.
        if padded := next((image for image in images if image.fill_regions), None):
            notes.append(f"Black or white fill at the edge is nodata, as in {padded.raster.name}.")
    return notes
