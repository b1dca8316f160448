"""A scene's DSM: its unit, its kind and its ground, and whether a model can use it."""

from functools import cached_property
from pathlib import Path

import numpy as np
from rasterio.io import DatasetReader
from rasterio.windows import Window

from mmseg_diff.errors import FileError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.height.above_ground import get_stated_kind
from mmseg_diff.geo.height.raster import SURFACE_NAMES, TERRAIN_NAMES, HeightRaster
from mmseg_diff.geo.height.siblings import detect_directory_kind
from mmseg_diff.geo.height.surface import Surface, WindowReader, has_ground_at_zero, sample_grid
from mmseg_diff.geo.height.unit_check import find_implausible_height
from mmseg_diff.geo.height.units import compute_unit_factor, get_model_unit, infer_unit_from_crs
from mmseg_diff.geo.image import ImageReader
from mmseg_diff.geo.raster.measure import measure_pixel_size
from mmseg_diff.geo.scene_files import Scene

_NOTED_GAP_FRACTION, _MAX_GAP_FRACTION = 0.05, 0.75
_SCALE_OPTION = "--dsm-scale (in a config: dsm_scale in bands)"


class DsmReader:
    """Reads the DSM at ``path`` on the grid of ``image``, in the unit of the model's heights.

    Attributes:
        unit: The unit in metres that the file declares, or None.
    """

    def __init__(self, path: Path, scene: Scene, image: DatasetReader, bands: Bands) -> None:
        dsm = HeightRaster(path, image, scene.same_grid, SURFACE_NAMES)
        dtm = HeightRaster(scene.dtm, image, scene.same_grid, TERRAIN_NAMES) if scene.dtm else None
        self._set_up(dsm, dtm, scene, image, bands)

    def _set_up(
        self,
        dsm: HeightRaster,
        dtm: HeightRaster | None,
        scene: Scene,
        image: DatasetReader,
        bands: Bands,
    ) -> None:
        self._dsm, self._dtm, self._scene, self._image, self._bands = dsm, dtm, scene, image, bands
        self._notes: list[str] = []
        self._is_kind_unknown = False
        self.raster, self.alignment, self.shape = self._dsm.raster, self._dsm.alignment, image.shape
        self.unit = self._dsm.unit
        self._set_unit_factors()

    def _set_unit_factors(self) -> None:
        bands, unit = self._bands, self.unit
        if not (unit or bands.dsm_scale) and get_model_unit(bands):
            unit = infer_unit_from_crs(self.raster)
        self._dsm.factor = factor = bands.dsm_scale or compute_unit_factor(unit, bands)
        if factor != 1 and not bands.dsm_scale and not (self.unit and bands.height_unit):
            self._notes.append(
                f"{self.raster.name} is multiplied by {factor:.4g}, assuming that "
                + ("the model takes metres" if self.unit else "it is in feet like its CRS")
                + f". Otherwise state the factor with {_SCALE_OPTION}."
            )
        if self._dtm:
            # A DTM that declares no unit has that of the DSM.
            self._dtm.factor = factor
            if self._dtm.unit and unit:
                self._dtm.factor *= self._dtm.unit / unit
            elif self._dtm.unit and not bands.dsm_scale:
                self._dtm.factor = compute_unit_factor(self._dtm.unit, bands)

    @cached_property
    def _pixel_metres(self) -> float | None:
        return measure_pixel_size(self._image) or self._bands.pixel_metres

    def _build_surface(self, read: WindowReader) -> Surface:
        window = self._bands.ground_window
        if self._bands.pixel_metres and self._pixel_metres:
            window = max(round(window * self._bands.pixel_metres / self._pixel_metres), 32)
        return Surface(read, self.shape, window, self._bands.height_scale)

    @cached_property
    def surface(self) -> Surface:
        """The DSM before its ground is subtracted."""
        dsm = self._dsm
        if dsm.nodata not in (None, 0):
            return self._build_surface(dsm.read)
        nonzero = self._build_surface(dsm.replace_nodata(0).read)
        if dsm.nodata == 0 and get_stated_kind(self._bands) == "absolute":
            return nonzero
        # Many rasters of height above ground declare their ground as nodata.
        surface = self._build_surface(dsm.replace_nodata(None).read)
        is_float = self.raster.dtypes[dsm.index - 1].startswith("float") or dsm.nodata == 0
        return nonzero if surface.has_zero_fill(nonzero, is_float) else surface

    @cached_property
    def _heights(self) -> tuple[Surface, bool]:
        """The surface that gives the heights, and whether it needs the ground filter."""
        dtm = self._dtm if self._bands.dsm_kind != "above_ground" else None
        if dtm and (heights := self._apply_terrain(dtm)):
            return heights, False
        if kind := get_stated_kind(self._bands):
            return self.surface, kind == "absolute"
        kind = self.surface.detect_kind() or detect_directory_kind(
            self._dsm, self._bands.height_scale
        )
        if kind == "absolute":
            self._notes.append(
                f"{self.raster.name} holds elevations, so its estimated ground is subtracted. If "
                "it is height above ground, use --height above_ground (in a config: dsm_kind in "
                "bands)."
            )
        elif kind is None:
            self._is_kind_unknown = True
            self._notes.append(
                f"{self.raster.name} has no height below {self.surface.valid_samples.min():.4g}, "
                "and is read as roof or canopy. If it holds elevations, use --height absolute "
                "(in a config: dsm_kind in bands)."
            )
        return self.surface, kind == "absolute"

    def _apply_terrain(self, dtm: HeightRaster) -> Surface | None:
        """Return height above ground by the DTM, or None if the DTM is unusable."""
        surface, name = self.surface, dtm.raster.name
        terrain = self._build_surface(dtm.read)
        if dtm.nodata is None:
            nonzero = self._build_surface(dtm.replace_nodata(0).read)
            # A smooth terrain that reaches sea level has values near zero as well.
            low = np.abs(nonzero.valid_samples)
            if low.size and np.percentile(low, 2) > surface.height_scale:
                terrain = nonzero
        differences = self._build_surface(
            lambda window: surface.read(window) - terrain.read(window)
        )
        if not differences.valid_samples.size:
            self._notes.append(f"{name} has only nodata under {self.raster.name} and is not used.")
            return None
        dsm_low, difference_low = (
            np.percentile(heights.valid_samples, 10) for heights in (surface, differences)
        )
        if abs(dsm_low) < abs(difference_low) and surface.detect_kind() != "absolute":
            self._notes.append(
                f"{self.raster.name} is already height above ground, so {name} is not subtracted."
            )
            return surface
        if (
            not has_ground_at_zero(differences.valid_samples, surface.height_scale)
            or difference_low < -surface.height_scale
        ) and differences.detect_kind() == "absolute":
            self._notes.append(
                f"{name} differs from the ground of {self.raster.name} by about "
                f"{abs(difference_low):.4g}, so the ground is estimated instead. Give both files "
                "the same vertical datum, and declare their units."
            )
            return None

        def read_heights(window: Window) -> np.ndarray:
            heights, ground = surface.read(window), terrain.read(window)
            gap_mask = np.isnan(ground) & ~np.isnan(heights)
            heights -= ground
            if gap_mask.any():
                heights[gap_mask] = surface.read_filtered(window)[gap_mask]
            return heights

        return self._build_surface(read_heights)

    def read_above_ground(self, window: Window) -> np.ndarray:
        """Return height above ground, with NaN at nodata."""
        surface, is_absolute = self._heights
        return surface.read_filtered(window) if is_absolute else surface.read(window)

    def sample_image_mask(self) -> np.ndarray:
        """Return whether the image has data at each of ``surface.samples``."""
        image = ImageReader(self._scene.image, self._bands, self._scene.band_indexes)
        return sample_grid(lambda window: ~np.isnan(image.read(window)[0]), self.shape)

    @cached_property
    def is_placeholder(self) -> bool:
        return self._bands.height_optional and self.surface.is_placeholder()

    @cached_property
    def gap_fraction(self) -> float:
        """The fraction of the image's valid pixels that have no height."""
        return 1.0 if self.is_placeholder else self._measure_gap_fraction()

    def _measure_gap_fraction(self) -> float:
        gap_mask = np.isnan(self.surface.samples)
        if gap_mask.any():
            gap_mask = gap_mask[self.sample_image_mask()]
        return float(gap_mask.mean()) if gap_mask.size else 0.0

    def list_coverage_notes(self) -> list[str]:
        """Return a note on each gap and on each assumption about the unit or the kind."""
        if self.is_placeholder:
            return [
                f"{self.raster.name} is nodata or constant over {self._scene.image}, so the "
                "model uses the image alone."
            ]
        _ = self._heights
        if self.gap_fraction < _NOTED_GAP_FRACTION:
            return [*self._notes]
        remedy = "large ones are read as ground"
        if self._bands.height_optional:
            remedy = "in large ones the model uses the image alone"
        return [
            *self._notes,
            f"{self.raster.name} has no heights for {self.gap_fraction:.0%} of "
            f"{self._scene.image}. Small gaps are interpolated, and {remedy}.",
        ]

    def check_coverage(self) -> None:
        """Raise a FileError if most of the image has no height."""
        if not self.surface.valid_samples.size:
            raise FileError(
                self.raster.name,
                f"has only nodata over {self._scene.image}. "
                "Check that the two files belong together.",
            )
        check_gap_fraction(self.gap_fraction, self.raster.name, self._scene.image)

    def check_range(self, bands: Bands) -> None:
        """Raise a FileError if the DSM is mostly nodata or is not in the unit of ``bands``."""
        if not bands.height_optional:
            self.check_coverage()
        elif self.is_placeholder:
            return
        self._check_kind_and_unit(bands)

    def _check_kind_and_unit(self, bands: Bands) -> None:
        surface, _ = self._heights
        if self._is_kind_unknown and surface.may_be_terrain():
            raise FileError(
                self.raster.name,
                f"has no height below {surface.valid_samples.min():.4g}, so it holds either "
                "elevations or one wide roof. State which with --height absolute or --height "
                "above_ground (in a config: dsm_kind in bands).",
            )
        if bands.dsm_scale or (self.unit and bands.height_unit):
            return
        height = find_implausible_height(*self._heights, self._pixel_metres, get_model_unit(bands))
        if height is not None:
            expected = 4 * bands.height_scale
            raise FileError(
                self.raster.name,
                f"seems to be in another unit than the model's heights: its tallest buildings or "
                f"trees are about {height:.3g} high, against {expected:.3g} in training. State the "
                f"factor that converts it with {_SCALE_OPTION}, or 1 if the unit is right. For "
                "training, declare each DSM's unit with gdal_edit -units.",
            )


def check_gap_fraction(fraction: float, dsm: str | Path, image: Path) -> None:
    """Raise a FileError if ``fraction`` is too large for a model that needs heights."""
    if fraction > _MAX_GAP_FRACTION:
        raise FileError(
            dsm,
            f"is nodata or absent over {fraction:.0%} of {image}, and the model needs heights. "
            "Supply a complete DSM, crop the image to this one, or use a model trained with init "
            "--height none. If the gaps are water or bare ground, fill them with its height.",
        )
