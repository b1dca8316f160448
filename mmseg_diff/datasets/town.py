"""A small synthetic town. Grey roofs look like the roads and yards, so that height matters."""

from pathlib import Path

import numpy as np
import rasterio
from rasterio.transform import from_origin
from scipy import ndimage

CLASSES = {
    "road": "#9e9ea6",
    "building": "#d64541",
    "grass": "#a6d96a",
    "tree": "#1b6e37",
    "water": "#3478d6",
}
_ROAD, _BUILDING, _GRASS, _TREE, _WATER = range(5)
_ASPHALT_COLOUR = (122, 122, 126)
_PIXEL_METRES = 0.5


def write_town(root: Path, size: int = 384, train: int = 6, val: int = 2) -> None:
    """Write images, absolute DSMs, labels and ``classes.csv`` in the standard layout."""
    for index in range(train + val):
        profile = {
            "driver": "GTiff",
            "width": size,
            "height": size,
            "crs": "EPSG:32632",
            "transform": from_origin(
                500_000 + 400 * index, 5_400_000, _PIXEL_METRES, _PIXEL_METRES
            ),
            "compress": "deflate",
        }
        layers = _generate_district(np.random.default_rng(index), size)
        for directory, values in zip(("images", "dsm", "labels"), layers, strict=True):
            path = root / ("train" if index < train else "val") / directory / f"district{index}.tif"
            path.parent.mkdir(parents=True, exist_ok=True)
            with rasterio.open(path, "w", count=len(values), dtype=values.dtype, **profile) as file:
                file.write(values)
    rows = [f"{value},{name},{colour}" for value, (name, colour) in enumerate(CLASSES.items())]
    (root / "classes.csv").write_text("\n".join(["value,name,colour", *rows, ""]))


def _generate_district(generator: np.random.Generator, size: int) -> tuple[np.ndarray, ...]:
    def generate_noise(sigma: float) -> np.ndarray:
        values = ndimage.gaussian_filter(generator.normal(size=(size, size)), sigma, mode="wrap")
        return values / values.std()

    y, x = np.indices((size, size))
    angle = generator.uniform(0, np.pi / 2)
    rotated_x, rotated_y = (
        x * np.cos(angle) + y * np.sin(angle),
        y * np.cos(angle) - x * np.sin(angle),
    )
    label, height = np.full((size, size), _GRASS, np.uint8), np.zeros((size, size))
    image = (104, 138, 76) + generate_noise(6)[..., None] * (7, 6, 3)

    def fill_region(
        mask: np.ndarray, class_index: int, colour: object, height_metres: np.ndarray | float = 0
    ) -> None:
        label[mask], image[mask] = class_index, colour
        height[mask] = np.broadcast_to(height_metres, mask.shape)[mask]

    water_noise = generate_noise(size / 12)
    fill_region(water_noise > np.quantile(water_noise, 0.91), _WATER, (52, 86, 112))
    fill_region((rotated_x % 128 < 13) | (rotated_y % 104 < 11), _ROAD, _ASPHALT_COLOUR)
    for _ in range(size * size // 350):
        centre = tuple(generator.integers(size, size=2))
        if label[centre] != _GRASS:
            continue
        distance_x, distance_y = (
            np.abs(rotated_x - rotated_x[centre]),
            np.abs(rotated_y - rotated_y[centre]),
        )
        length, width = generator.uniform(9, 19, 2)
        if (label[(distance_x < length + 3) & (distance_y < width + 3)] == _GRASS).all():
            lot_mask, land_use_draw = (
                (distance_x < length) & (distance_y < width),
                generator.random(),
            )
            if land_use_draw < 0.25:
                fill_region(lot_mask, _ROAD, _ASPHALT_COLOUR)
            elif land_use_draw < 0.65:
                fill_region(lot_mask, _BUILDING, _ASPHALT_COLOUR, generator.uniform(5, 14))
            else:
                fill_region(
                    lot_mask, _BUILDING, (168, 88, 68), generator.uniform(8, 11) - 0.2 * distance_y
                )
    for _ in range(size * size // 1500):
        row, column = generator.integers(size, size=2)
        crown = 1 - (np.hypot(y - row, x - column) / generator.uniform(6, 12)) ** 2
        if np.isin(label[crown > 0], (_GRASS, _TREE)).all():
            fill_region(crown > 0, _TREE, (58, 98, 54), 4 + 8 * crown)
    image += generator.normal(0, 5, image.shape) + 4 * generate_noise(1)[..., None]
    terrain = generator.uniform(240, 290) + 0.015 * rotated_x + 0.4 * generate_noise(size / 6)
    dsm = terrain + height + generator.normal(0, 0.1, height.shape)
    image = image.clip(0, 255).astype(np.uint8).transpose(2, 0, 1)
    return image, dsm[None].astype(np.float32), label[None]
