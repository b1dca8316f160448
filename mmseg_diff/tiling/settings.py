"""How a scene is cut into windows at inference: the typed form of a model's ``test_cfg``."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmseg_diff.errors import ConfigError
from mmseg_diff.limits import MAX_WINDOW, check_window
from mmseg_diff.tiling.grid import Axis, WindowGrid, fit_window

type Size = int | Sequence[int]


@dataclass(frozen=True)
class WindowSettings:
    """The keys of ``model.test_cfg``.

    Attributes:
        crop_size: The window. The default is the one that the model was trained on.
        overlap: The fraction of a window that the next one covers.
        stride: The distance between windows in pixels, in place of ``overlap``.
        span: For a model that takes any size. Windows are then up to ``span`` times the trained
            one, with as many pixels of overlap, and shrink to fit each scene. ``crop_size`` and
            ``stride`` turn it off.
        blend: ``"taper"`` fades each window towards its edges, and ``"even"`` averages.
        batch_size: The number of windows in a forward pass.
        mode: ``"whole"`` resizes a scene to one window when testing.
    """

    crop_size: Size | None = None
    overlap: float = 0.25
    stride: Size | None = None
    span: float | None = None
    blend: str = "taper"
    batch_size: int | None = None
    mode: str = "slide"

    def __post_init__(self) -> None:
        for key, is_valid, expected in (
            ("overlap", 0 <= self.overlap < 1, "a fraction from 0 to below 1"),
            ("blend", self.blend in ("taper", "even"), "'taper' or 'even'"),
            ("mode", self.mode in ("slide", "whole"), "'slide' or 'whole'"),
        ):
            if not is_valid:
                raise ConfigError(f"test_cfg.{key}", f"is {getattr(self, key)!r}. Use {expected}.")
        if self.crop_size:
            check_window(expand_size(self.crop_size), "test_cfg.crop_size")

    def build_grid(
        self, shape: Sequence[int], trained_window: Size, unit: int, side_limit: int = MAX_WINDOW
    ) -> WindowGrid:
        """Return the windows over a scene.

        Those that ``span`` enlarges are multiples of ``unit``, up to ``side_limit`` pixels a side.
        """
        window = expand_size(self.crop_size or trained_window)
        stride = expand_size(self.stride or [round(side * (1 - self.overlap)) for side in window])
        axes = []
        for length, side, step in zip(shape, window, stride, strict=True):
            if self.span and not (self.crop_size or self.stride or self.mode == "whole"):
                max_side = min(round(side * self.span), max(side_limit // unit * unit, side))
                side, step = fit_window(length, max_side, side - step, unit)
            axes.append(Axis(length, side, step, self.blend))
        return WindowGrid(*axes)


def expand_size(size: Size) -> tuple[int, int]:
    """Return (height, width), given those or one side for both."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])
