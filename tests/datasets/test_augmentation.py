import numpy as np

from mmseg_diff.datasets.augmentation import augment_crop


def test_a_crop_draws_from_its_own_seed_and_leaves_the_global_generator_alone():
    def read_crop(generator, size):
        return {"first": generator.random()}

    np.random.seed(1)
    np.random.normal()  # This caches a second value.
    values = augment_crop(read_crop, lambda crop: [crop["first"], np.random.random()], 7, (8, 8))
    assert values == np.random.RandomState([0, 7]).random(2).tolist()
    assert np.random.normal(size=3).tolist() == np.random.RandomState(1).normal(size=4)[1:].tolist()
