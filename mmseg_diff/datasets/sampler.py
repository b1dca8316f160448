"""An infinite sequence of crop ids that depends only on the seed."""

from collections.abc import Iterator, Sized
from itertools import count

from mmengine.dist import get_dist_info, sync_random_seed
from mmseg.registry import DATA_SAMPLERS
from torch.utils.data import Sampler


@DATA_SAMPLERS.register_module()
class CropSampler(Sampler):
    """Assigns crop ids to ranks round-robin, so that every world size gives the same batches."""

    def __init__(self, dataset: Sized, seed: int | None = None) -> None:
        self.dataset = dataset
        self.seed = sync_random_seed() if seed is None else seed
        self.rank, self.world_size = get_dist_info()
        self._skipped_count = 0

    def skip(self, crop_count: int) -> None:
        """Skip this rank's first ``crop_count`` crops without reading them."""
        self._skipped_count = crop_count

    def __iter__(self) -> Iterator[int]:
        first_id = (self.seed << 32) + self._skipped_count * self.world_size
        return count(first_id + self.rank, self.world_size)

    def __len__(self) -> int:
        return len(self.dataset)
