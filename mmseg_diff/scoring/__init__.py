"""The parts of ``score``, which compares finished maps with a reference and needs no torch."""
