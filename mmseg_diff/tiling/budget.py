"""The limit on windows, batches and blocks, for models with many bands or classes."""

# Up to this many bands and classes together, the network's own features dominate the memory.
_MAX_UNLIMITED_DEPTH = 36
# 100 MB of float32. Reading, inference and writing hold about ten such arrays at once.
_MAX_ARRAY_VALUES = 3 << 23


def compute_pixel_limit(depth: int) -> int | None:
    """Return the maximum pixel count of a window, batch or block, or None for no limit.

    Args:
        depth: The number of input channels plus the number of classes.
    """
    return _MAX_ARRAY_VALUES // depth if depth > _MAX_UNLIMITED_DEPTH else None
