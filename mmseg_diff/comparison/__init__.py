"""Training several configs, and scoring them on the same pixels."""
