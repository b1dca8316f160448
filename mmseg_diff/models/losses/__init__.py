"""Losses that any mmseg head can call."""
