"""Running a pipeline on a crop, or on a mosaic of four, with randomness from the crop's id."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from mmengine.dataset import Compose
from numpy.random import RandomState

type ReadCrop = Callable[[RandomState, Sequence[int]], dict[str, Any]]


def augment_crop(
    read_crop: ReadCrop, pipeline: Compose, crop_id: int, size: Sequence[int], quadrant: int = 0
) -> Any:
    bit_generator, generator = _get_generators(threading.get_ident())
    generator.seed([*divmod(crop_id, 1 << 32), *[quadrant] * bool(quadrant)])
    results = {**read_crop(generator, size), "crop_id": crop_id}
    # mmseg's transforms draw from NumPy's global generator, whose state belongs to the caller.
    caller_generator, caller_state = np.random.get_bit_generator(), np.random.get_state(False)
    np.random.set_bit_generator(bit_generator)
    try:
        return pipeline(results)
    finally:
        np.random.set_bit_generator(caller_generator)
        if caller_state["has_gauss"]:  # Replacing the bit generator discards this cached value.
            np.random.set_state(caller_state)


@lru_cache(maxsize=64)
def _get_generators(thread_id: int) -> tuple[np.random.MT19937, RandomState]:
    """Creating a generator takes a fifth as long as reading a crop, so each thread reuses one."""
    bit_generator = np.random.MT19937()
    return bit_generator, RandomState(bit_generator)


def build_mosaic(read_crop: ReadCrop, pipeline: Compose, crop_id: int, size: Sequence[int]) -> Any:
    """Run all but the last step of ``pipeline`` on each quadrant, and the last on the whole."""
    augment, pack = Compose(pipeline.transforms[:-1]), Compose(pipeline.transforms[-1:])
    sizes = enumerate(product(*((side // 2, side - side // 2) for side in size)), 1)
    quadrants = [
        augment_crop(read_crop, augment, crop_id, quadrant_size, index)
        for index, quadrant_size in sizes
    ]
    results = {**quadrants[0], "img_shape": tuple(size), "ori_shape": tuple(size)}
    for key in ("img", *results["seg_fields"]):
        arrays = [quadrant[key] for quadrant in quadrants]
        results[key] = np.vstack([np.hstack(arrays[:2]), np.hstack(arrays[2:])])
    return pack(results)
