"""Tracing an integer raster as a polygon coverage, one horizontal strip at a time.

All geometry is in pixel coordinates (column, row). Tracing needs shapely, and ``options`` can be
imported without it.

Name an array subscript before passing it to another subscript or to a NumPy function. mypy checks
it again for each overload of the outer call, so the time is exponential in the depth of nesting.
"""
