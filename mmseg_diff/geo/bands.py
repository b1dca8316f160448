"""The bands of a model's input: their meaning, scaling and pixel size."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmseg_diff.errors import ConfigError
from mmseg_diff.limits import MAX_BANDS

HEIGHT_KINDS = ("absolute", "above_ground")


@dataclass(frozen=True)
class Bands:
    """The optical bands, and the height that may follow them.

    Attributes:
        mean, std: One value per optical band, in the file's units.
        dtype: The data type of the training images.
        height: ``"absolute"`` for a DSM, ``"above_ground"`` for an nDSM, or None.
        height_scale: In the DSM's units. The model receives asinh(height / height_scale).
        ground_window: The width in pixels of the widest building. In an absolute DSM,
            narrower raised objects are excluded from the ground estimate.
        names: What each optical band measures, such as ``"red"``, or None if that is unknown.
            A file that has these names in another order is reordered. ``""`` matches any band.
        pixel_metres: The ground size of a pixel in metres, or None if that is unknown.
        height_unit: ``"m"`` if the training heights are known to be in metres, or else None.
        excluded: The numbers, from 1, of bands that the files have and the model does not read.
        applies_scaling: Whether ``mean`` and ``std`` are of values after each file's scale and
            offset, and not of stored values.
        default_scaling: The training files' scale and offset, for a file that has lost its own.
        dsm_kind: One of ``HEIGHT_KINDS``, to override the kind that is detected in each DSM.
        dsm_scale: The factor from a DSM's values to the model's heights. It overrides the unit
            that a file declares, and disables the check of the unit.
        height_optional: The model is told where height is missing, and is trained to use the
            image alone there. Otherwise a gap is read as ground.
    """

    mean: Sequence[float]
    std: Sequence[float]
    dtype: str = "uint8"
    height: str | None = None
    height_scale: float = 4.0
    ground_window: int = 1024
    names: Sequence[str] | None = None
    pixel_metres: float | None = None
    height_unit: str | None = None
    excluded: Sequence[int] | None = None
    applies_scaling: bool = False
    default_scaling: Sequence[float] | None = None
    dsm_kind: str | None = None
    dsm_scale: float | None = None
    height_optional: bool = False

    def __post_init__(self) -> None:
        for name in ("mean", "std", "names", "excluded", "default_scaling"):
            object.__setattr__(self, name, getattr(self, name) and tuple(getattr(self, name)))
        if len(self.mean) != len(self.std) or min(*self.std, self.height_scale) <= 0:
            raise ConfigError(
                "bands",
                f"has mean={self.mean}, std={self.std} and height_scale={self.height_scale}. mean "
                "and std must have equal lengths, and std and height_scale must be positive.",
            )
        if not 1 <= self.optical <= MAX_BANDS:
            raise ConfigError(
                "bands", f"lists {self.optical} optical bands. List 1 to {MAX_BANDS}."
            )
        if self.names is not None and len(self.names) != self.optical:
            raise ConfigError(
                "bands.names", f"is {self.names}. List one name for each of {self.optical} bands."
            )
        for name in ("height", "dsm_kind"):
            if (kind := getattr(self, name)) not in (*HEIGHT_KINDS, None):
                raise ConfigError(
                    f"bands.{name}", f"is {kind!r}. Use one of {HEIGHT_KINDS} or None."
                )
        if self.dsm_scale is not None and not 0 < self.dsm_scale < float("inf"):
            raise ConfigError("bands.dsm_scale", f"is {self.dsm_scale}. Use a positive factor.")

    def is_interchangeable(self, other: "Bands") -> bool:
        """Whether both normalise the input identically. Other fields affect only file reading."""
        return self._get_normalisation() == other._get_normalisation()

    def _get_normalisation(self) -> tuple:
        return self.mean, self.std, self.height and (self.height_scale, self.height_optional)

    @property
    def optical(self) -> int:
        return len(self.mean)

    @property
    def channels(self) -> int:
        return self.optical + (self.height is not None)
