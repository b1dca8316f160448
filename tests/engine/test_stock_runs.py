"""Our models on mmseg's LoveDA config, with mmengine's runner and none of our hooks."""

from pathlib import Path

import mmseg
import numpy as np
import pytest
import rasterio
import torch
from helpers import colourise_label, make_label, read_raster
from mmengine.config import Config
from mmengine.runner import Runner
from mmseg.datasets import LoveDADataset
from PIL import Image

from mmseg_diff import apis, config_path
from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.errors import InputError

STOCK_CONFIG = Path(mmseg.__file__).parent.joinpath(
    ".mim/configs/pspnet/pspnet_r18-d8_4xb4-80k_loveda-512x512.py"
)
# Label 0 is ignored. Classes 0 and 1 exchange their colours if the band order is reversed.
IMAGE_COLOURS = [(20, 20, 20), (220, 90, 30), (30, 90, 220), (90, 220, 90)]
VALIDATION_SHAPES = {"a": (96, 128), "b": (128, 80)}


def write_loveda(root):
    for split in ("train", "val"):
        for seed, (name, shape) in enumerate(VALIDATION_SHAPES.items()):
            label = make_label((64, 64), 4, seed).repeat(2, 0).repeat(2, 1)[: shape[0], : shape[1]]
            image = colourise_label(label, IMAGE_COLOURS).transpose(1, 2, 0)
            for directory, values in (("img_dir", image), ("ann_dir", label)):
                (root / directory / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(root / directory / split / f"{name}.png")


def build_config(root, variant):
    config = Config.fromfile(STOCK_CONFIG).to_dict()
    model = Config.fromfile(config_path("_base_/models/pkdiff_fast.py")).to_dict()["model"]
    model["backbone"].update(pretrained=False, depths=(1, 1, 1, 1), dims=(16, 16, 32, 32))
    model["neck"].update(out_channels=16)
    model["decode_head"].update(num_classes=7)
    model["tuned"] = False
    config["data_preprocessor"]["size"] = (64, 64)
    if variant == "bands":
        model.update(bands=dict(mean=[120, 110, 100], std=[60] * 3), data_preprocessor=None)
    elif variant == "bgr network":
        model["data_preprocessor"] = config["data_preprocessor"] | dict(bgr_to_rgb=False)
        model["test_cfg"] = dict(mode="whole")
    else:
        model["test_cfg"] = dict(mode="slide", crop_size=(64, 64), stride=(48, 48))
    for split in ("train", "val", "test"):
        loader = config[f"{split}_dataloader"]
        loader.update(batch_size=3, num_workers=0, persistent_workers=False)
        loader["dataset"]["data_root"] = str(root)
        steps = {step["type"]: step for step in loader["dataset"]["pipeline"]}
        steps.get("Resize", {}).update(scale=(128, 128))
        steps.get("RandomResize", {}).update(scale=(128, 64))  # Some crops are below 64 px.
        steps.get("RandomCrop", {}).update(crop_size=(64, 64))
    config["env_cfg"] = {}
    config["train_cfg"].update(max_iters=30, val_interval=30)
    config["test_evaluator"]["output_dir"] = str(root / "test_maps")
    config.update(
        model=model,
        custom_imports=dict(imports=["mmseg_diff"]),
        optim_wrapper=dict(optimizer=dict(type="AdamW", lr=1e-2)),
        randomness=dict(seed=0),
        work_dir=str(root / "run"),
        log_level="ERROR",
    )
    config["visualizer"]["name"] = config["experiment_name"] = root.name
    return Config(config, format_python_code=variant == "top-level preprocessor")


@pytest.fixture(scope="module", params=["top-level preprocessor", "bgr network", "bands"])
def stock_run(request, tmp_path_factory, mmseg_scope):
    root = tmp_path_factory.mktemp("loveda")
    write_loveda(root)
    config = build_config(root, request.param)
    Runner.from_cfg(config).train()
    config = Config(config.to_dict(), format_python_code=False)
    config.load_from = str(root / "run/iter_30.pth")
    return root, Runner.from_cfg(config).test()


def edit_stored_config(root, output_directory, original, replacement):
    checkpoint = read_checkpoint(root / "run/iter_30.pth")
    meta, path = checkpoint["meta"], output_directory / "model.pth"
    assert original in meta["cfg"]
    meta["cfg"] = meta["cfg"].replace(original, replacement)
    torch.save(dict(meta=meta, state_dict=checkpoint["state_dict"]), path)
    return path


def test_predict_gives_the_maps_of_mmsegs_test(stock_run):
    root, scores = stock_run
    assert scores["aAcc"] > 70
    report = apis.predict(root / "run/iter_30.pth", root / "img_dir/val", root / "maps")
    assert tuple(report.classes) == LoveDADataset.METAINFO["classes"]
    for name in VALIDATION_SHAPES:
        expected = (
            read_raster(root / f"test_maps/{name}.png") - 1
        )  # IoUMetric undoes reduce_zero_label.
        assert (read_raster(root / f"maps/{name}.tif") == expected).mean() > 0.99
    with rasterio.open(root / "maps/a.tif") as raster:
        palette = [list(raster.colormap(1)[index][:3]) for index in range(7)]
    assert palette == LoveDADataset.METAINFO["palette"]
    assert load_model(root / "run/iter_30.pth").segmentor.window_size.tolist() == [64, 64]


@pytest.mark.parametrize("stock_run", ["top-level preprocessor"], indirect=True)
@pytest.mark.parametrize(
    "original, replacement, message",
    [
        ("'LightDenoiser'", "'pathlib.Path'", "not a registered"),
        ("'Resize'", "'CLAHE'", "CLAHE"),
        ("'LoadImageFromFile'", "'LoadImageFromFile', imdecode_backend='tifffile'", "band order"),
        ("'DiffusionSegmentor'", "'EncoderDecoder'", "not a segmentation model"),
    ],
)
def test_an_unusable_stored_config_is_refused(stock_run, tmp_path, original, replacement, message):
    with pytest.raises(InputError, match=message):
        load_model(edit_stored_config(stock_run[0], tmp_path, original, replacement))


@pytest.mark.parametrize("stock_run", ["top-level preprocessor"], indirect=True)
def test_the_stored_config_is_not_executed(stock_run, tmp_path):
    code = f"avg_non_ignore=open({str(tmp_path / 'marker')!r}, 'w')"
    trained = load_model(edit_stored_config(stock_run[0], tmp_path, "avg_non_ignore=True", code))
    assert trained.segmentor.num_classes == 7 and not (tmp_path / "marker").exists()


def test_our_runtime_trains_and_draws_a_stock_data_set(tmp_path, mmseg_scope):
    write_loveda(tmp_path)
    config = build_config(tmp_path, "top-level preprocessor").to_dict()
    config |= Config.fromfile(config_path("_base_/runtime.py")).to_dict()
    config["train_cfg"]["max_iters"] = 2
    Config(config, format_python_code=False).dump(tmp_path / "config.py")
    model = apis.train(tmp_path / "config.py")
    apis.test(tmp_path / "config.py", model, show_dir=tmp_path / "pictures")
    apis.predict(model, tmp_path / "img_dir/val", tmp_path / "maps")
    assert (
        read_raster(tmp_path / "maps/a.tif") == read_raster(tmp_path / "test_maps/a.png") - 1
    ).mean() > 0.99
    image, picture = (
        read_raster(tmp_path / "img_dir/val/a.png"),
        read_raster(tmp_path / "pictures/a.png"),
    )
    # The first panel is enlarged twice, and lies below the title and its caption.
    assert np.array_equal(picture[:, 62:254:2, 8:264:2].argmax(0), image.argmax(0))
