"""Raster files: reading, windows, alignment to another grid, and sizes on the ground."""
