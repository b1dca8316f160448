"""Schedules, the denoising recursion and HERD, in plain torch."""
