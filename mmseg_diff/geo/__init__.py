"""Rasters, heights, labels and map writers. Nothing here imports torch or an mm* library."""
