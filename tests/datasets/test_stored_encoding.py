import numpy as np
import rasterio
from helpers import RGB, make_label, make_noise_image, write_raster
from rasterio.enums import ColorInterp

from mmseg_diff.datasets.folder import SceneFolderDataset
from mmseg_diff.geo.writers.pictures import save_picture


def test_a_config_of_release_0_2_reads_its_files_as_stored(tmp_path):
    image, heights = make_noise_image(), np.float32(30 * (make_label() == 1))
    write_raster(tmp_path / "val/labels/a.tif", make_label())
    with rasterio.open(write_raster(tmp_path / "val/images/a.tif", image), "r+") as raster:
        raster.colorinterp = [ColorInterp.blue, ColorInterp.green, ColorInterp.red]
    with rasterio.open(write_raster(tmp_path / "val/dsm/a.tif", heights), "r+") as raster:
        raster.units = ["ft"]
    save_picture(np.zeros((8, 8, 3), np.uint8), tmp_path / "val/images/previews/a.png")
    bands = dict(RGB, height="above_ground")
    dataset = SceneFolderDataset(str(tmp_path), bands, "val", dict(classes="abc"))
    assert len(dataset) == 1
    np.testing.assert_allclose(dataset[0]["img"].transpose(2, 0, 1), [*image, heights], rtol=1e-6)
