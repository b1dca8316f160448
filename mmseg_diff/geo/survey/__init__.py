"""Inspection of a data directory: its layout, bands, legend and errors."""
