"""Writers of rasters, polygons and pictures."""
