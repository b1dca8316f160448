"""Whole models: what the runner trains and the stitcher calls."""
