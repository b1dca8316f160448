import numpy as np
import pytest
from helpers import RGB, make_noise_image, write_raster
from hypothesis import given
from hypothesis import strategies as st
from rasterio.windows import Window

from mmseg_diff.datasets.crops import CropReader
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.scene import ReaderPool
from mmseg_diff.geo.scene_files import Scene

INPUTS = InputSpec.from_dict(RGB, {"classes": ["field", "road", "pool"], "values": [0, 1, 2]})


def build_reader(directory, labels, region=None):
    image = write_raster(directory / "image.tif", make_noise_image(labels.shape))
    scene = Scene("a", image, label=write_raster(directory / "label.tif", labels), region=region)
    return CropReader([scene], ReaderPool(INPUTS), (1, 1), balance_classes=True)


def draw_labels(reader, count, size=(32, 32)):
    generator = np.random.RandomState(0)
    return [reader.read_crop(generator, size)["gt_seg_map"] for _ in range(count)]


def test_a_class_on_a_thousandth_of_the_pixels_is_in_many_crops(tmp_path):
    labels = np.zeros((640, 640), np.uint8)
    labels[:, 400:], labels[100:120, 100:120] = 1, 2
    rate = np.mean([2 in crop for crop in draw_labels(build_reader(tmp_path, labels), 300)])
    assert 0.08 < rate < 0.3  # Uniform windows give 0.007.


@given(row=st.integers(20, 599), column=st.integers(10, 89))
def test_every_crop_holds_the_only_label_of_its_region(tmp_path_factory, row, column):
    labels = np.zeros((600, 100), np.uint8)
    labels[20:, 10:90] = 255
    labels[row, column] = 2
    reader = build_reader(tmp_path_factory.mktemp("scene"), labels, Window(10, 20, 80, 580))
    assert reader.label_index.area == 1
    for crop in draw_labels(reader, 4):
        assert crop[crop != 255].tolist() == [2]


def test_the_labelled_fraction_leaves_out_nodata(tmp_path):
    labels = np.full((256, 512), 255, np.uint8)
    labels[::2, :256] = 1
    reader = build_reader(tmp_path, labels)
    image = make_noise_image(labels.shape)
    image[..., 256:] = 0
    write_raster(tmp_path / "image.tif", image, nodata=0)
    reader = CropReader(reader._scenes, ReaderPool(INPUTS), (1, 1))
    assert reader.estimate_labelled_fraction() == pytest.approx(0.5, abs=0.02)
