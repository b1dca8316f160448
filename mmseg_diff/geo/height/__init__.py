"""Height above ground on an image's grid, from a DSM."""

from mmseg_diff.geo.height.above_ground import height_of_array

__all__ = ["height_of_array"]
