"""Label rasters, label polygons and class tables."""
