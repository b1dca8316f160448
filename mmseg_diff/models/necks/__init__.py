"""Fusion between the backbone and the head."""
