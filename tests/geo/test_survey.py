import numpy as np
import pytest
from helpers import RGB, make_label, make_noise_image, write_data_directory, write_raster

from mmseg_diff.errors import InputError
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.inputs import InputSpec
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.survey.audit import audit_scenes
from mmseg_diff.geo.survey.bands import survey_bands
from mmseg_diff.geo.survey.layout import list_split_scenes
from mmseg_diff.geo.survey.pairing import find_height_file


def test_sidecar_files_are_skipped_and_suffixes_may_differ(tmp_path):
    root = tmp_path / "données [2021]"
    image = write_raster(root / "val/images/Zone 1.é.TIF", make_noise_image())
    label = write_raster(root / "val/labels/Zone 1.é.png", make_label(), False)
    dsm = write_raster(root / "val/dsm/Zone 1.é.tiff", make_label())
    for name in (
        "Zone 1.é.TIF.aux.xml",
        "Zone 1.é.TIF.ovr",
        "._Zone 1.é.TIF",
        "Thumbs.db",
        "a.tfw",
    ):
        (image.parent / name).write_bytes(b"")
    (scene,) = list_split_scenes(root, "val")
    assert (scene.image, scene.label, scene.dsm, find_height_file(image, image.stem, None)) == (
        image,
        label,
        dsm,
        dsm,
    )


def test_mmseg_layout_is_supported(tmp_path):
    for split in ("train", "val"):
        write_raster(tmp_path / "img_dir" / split / f"{split}.png", make_noise_image(), False)
        write_raster(tmp_path / "ann_dir" / split / f"{split}.png", make_label(), False)
    assert [scene.label for scene in list_split_scenes(tmp_path, "test")] == [
        tmp_path / "ann_dir/val/val.png"
    ]


@pytest.mark.parametrize("count, fraction", [(1, 12 / 64), (4, 12 / 64), (5, 1 / 5), (12, 2 / 12)])
def test_held_out_pixels_are_never_trained_on(tmp_path, count, fraction):
    split_masks = {
        name: np.zeros((48, 64)) for name in write_data_directory(tmp_path, splits={"": count})
    }
    for split, split_code in (("train", 1), ("val", 10)):
        for scene in list_split_scenes(tmp_path, split):
            split_masks[scene.name][scene.region.toslices() if scene.region else ...] += split_code
    split_codes = np.stack(list(split_masks.values()))
    assert set(np.unique(split_codes)) == {1, 10}
    assert (split_codes == 10).mean() == pytest.approx(fraction)


def test_every_problem_is_listed_by_file(tmp_path):
    write_data_directory(tmp_path, splits={"train": 8, "val": 1})
    images, labels = tmp_path / "train/images", tmp_path / "train/labels"
    (labels / "scene 0.tif").unlink()
    write_raster(labels / "scene 1.tif", make_label((48, 63)))
    (images / "scene 2.tif").write_bytes(b"")
    write_raster(images / "scene 3.tif", make_noise_image(bands=5))
    for index, suffix in ((4, "tif"), (5, "png"), (6, "jpg")):
        (images / f"scene {index}.tif").unlink()
        path = write_raster(images / f"scene {index}.{suffix}", make_noise_image(), suffix == "tif")
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    problems = audit_scenes(
        list_split_scenes(tmp_path, "train"), InputSpec(Bands(**RGB), Legend("abc"))
    ).problems
    causes = ["has no label", "63 x 48", "is empty", "has 5 bands", *["truncated"] * 3]
    assert len(problems) == len(causes)
    for index, (problem, cause) in enumerate(zip(problems, causes, strict=True)):
        assert f"scene {index}." in problem and cause in problem


def test_duplicate_image_stems_are_rejected(tmp_path):
    write_data_directory(tmp_path)
    write_raster(tmp_path / "train/images/scene 0.png", make_noise_image(), False)
    with pytest.raises(InputError, match="have the same name"):
        list_split_scenes(tmp_path, "train")


@pytest.mark.parametrize("ground, kind", [(0, "above_ground"), (3, "absolute"), (250, "absolute")])
def test_survey_infers_statistics_and_height_kind(tmp_path, ground, kind):
    for name, label in write_data_directory(tmp_path, splits={"train": 2}).items():
        write_raster(
            tmp_path / "train/dsm" / f"{name}.tif", ground + 8 * (label == 1).astype("float32")
        )
    bands, _ = survey_bands(list_split_scenes(tmp_path, "train"))
    pixels = np.hstack([make_noise_image(seed=seed).reshape(3, -1) for seed in range(2)])
    np.testing.assert_allclose([bands.mean, bands.std], [pixels.mean(1), pixels.std(1)], rtol=1e-3)
    assert (bands.height, bands.height_scale, bands.ground_window) == (kind, 2, 200)


@pytest.mark.parametrize(
    "ground, profile, kind", [(250, {}, "absolute"), (0, {"nodata": 0}, "above_ground")]
)
def test_shared_dsm_with_zeros_is_used_for_all_scenes(tmp_path, ground, profile, kind):
    write_data_directory(tmp_path, splits={"train": 2})
    dsm = ground + 8 * (make_label() == 1).astype("float32")
    dsm[:, :10] = 0
    write_raster(tmp_path / "train/dsm/survey.tif", dsm, **profile)
    bands, _ = survey_bands(list_split_scenes(tmp_path, "train"))
    assert (bands.height, bands.height_scale) == (kind, 2)
