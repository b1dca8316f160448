"""Sampling the files of a data set."""

from collections.abc import Callable, Sequence

from mmseg_diff.errors import InputError


def sample_evenly_spaced_items[T](items: Sequence[T], count: int) -> list[T]:
    """At most ``count`` items, evenly spaced."""
    return list(items[:: -(-len(items) // count) or 1])


def map_readable_items[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Skip items that raise an InputError, unless all do. The audit reports them later."""
    results, errors = [], []
    for item in items:
        try:
            results.append(function(item))
        except InputError as error:
            errors.append(error)
    if errors and not results:
        raise errors[0]
    return results


def round_value(value: float) -> float:
    return float(f"{value:.4g}")
