"""The window stitcher, over any callable, in plain torch."""
