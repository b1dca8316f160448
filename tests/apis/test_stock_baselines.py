"""mmseg's configs as baselines, by name or path, in init and compare."""

import numpy as np
import pytest
from helpers import read_raster

from mmseg_diff import apis
from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.cli import main
from mmseg_diff.engine.configuration import load_config
from mmseg_diff.errors import InputError
from mmseg_diff.zoo import find_config

pytestmark = pytest.mark.filterwarnings("ignore")

PSPNET = "pspnet_r50-d8_4xb2-80k_cityscapes-512x1024"
# AmpOptimWrapper, SyncBN, a warm-up and four auxiliary heads.
BISENET = "bisenetv2_fcn_4xb4-amp-160k_cityscapes-1024x1024"
SMALL_CONFIG = """
model = dict(
    type="EncoderDecoder",
    pretrained={weights!r},
    backbone=dict(type="ResNet", depth=18, base_channels=8, stem_channels=8),
    decode_head=dict(
        type="FCNHead", in_channels=64, in_index=3, channels=8, num_classes=2, out_channels=1,
        loss_decode=dict(type="CrossEntropyLoss", class_weight=[1, 2]),
    ),
)
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="SGD", lr=0.123))
param_scheduler = [dict(type="MultiStepLR", milestones=[50], by_epoch=False)]
train_cfg = dict(type="IterBasedTrainLoop", max_iters=100)
"""


@pytest.mark.parametrize("spelling", ["{}", "{}.py", "pspnet/{}", "configs/pspnet/{}.py"])
def test_builtin_config_is_found_by_any_spelling(spelling):
    assert find_config(spelling.format(PSPNET)).parts[-2:] == ("pspnet", f"{PSPNET}.py")


@pytest.mark.parametrize(
    "name, message",
    [
        (PSPNET.replace("80k", "80K"), f"Did you mean {PSPNET}"),
        (f"my_copies/{PSPNET}.py", "neither a config file nor"),
        ("pkdif-fast", "Did you mean pkdiff-fast"),
        ("segformer_mit-b0", "Did you mean segformer_mit-b0_"),
        ("mask2former_r50_8xb2-160k_ade20k-512x512", "cannot be a baseline.*MMDetection"),
        ("vpd_sd_4xb8-25k_nyu-480x480", "cannot be a baseline.*depth"),
    ],
)
def test_init_refuses_unknown_and_unsupported_models(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        apis.init(tmp_path, tmp_path / "config.py", name)


def test_written_config_trains_resumes_tests_and_predicts(tmp_path, training_artifacts):
    config = tmp_path / "config.py"
    main(
        [
            "init",
            str(training_artifacts.data),
            "--model",
            BISENET,
            "--iters",
            "2",
            "--out",
            str(config),
        ]
    )
    assert load_config(config).optim_wrapper.optimizer.type == "SGD"
    options = {
        "train_dataloader": dict(batch_size=2, dataset=dict(window_size=64)),
        **dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator")),
    }
    apis.train(config, tmp_path, cfg_options=options)
    options |= {"train_cfg.max_iters": 4, "default_hooks.checkpoint.interval": 1}
    model = apis.train(config, tmp_path, resume=True, cfg_options=options)
    # After 3 of 4 iterations: its polynomial decay from 0.05, at iteration 120,000 of 160,000.
    group = read_checkpoint(tmp_path / "iter_3.pth")["optimizer"]["param_groups"][0]
    assert group["lr"] == pytest.approx(0.05 * (40 / 159) ** 0.9, rel=0.01)
    scores = apis.test(config, model, tmp_path / "test")
    apis.predict(model, training_artifacts.data / "val", tmp_path / "maps")
    assert read_raster(tmp_path / "maps/district3.tif").shape == (1, 160, 160)
    label_paths = sorted(training_artifacts.data.glob("val/labels/*.tif"))
    matches = [
        read_raster(path) == read_raster(tmp_path / "maps" / path.name) for path in label_paths
    ]
    assert scores["OA"] == pytest.approx(100 * np.mean(matches), abs=0.25)


def test_compare_refuses_unsupported_family_before_training(tmp_path, training_artifacts):
    with pytest.raises(InputError, match="cannot be a baseline"):
        apis.compare(
            [training_artifacts.config, "mask2former_r50_8xb2-160k_ade20k-512x512"],
            tmp_path / "out",
        )
    assert not (tmp_path / "out").exists()


def test_compare_names_all_unusable_weights_before_training(tmp_path, training_artifacts):
    (tmp_path / "truncated.pth").write_bytes(b"PK\x03\x04")
    configs = [tmp_path / "missing.py", tmp_path / "truncated.py"]
    for config in configs:
        config.write_text(SMALL_CONFIG.format(weights=str(config.with_suffix(".pth"))))
    with pytest.raises(InputError, match=r"- missing: .*missing\.pth.*\n- truncated: "):
        apis.compare([training_artifacts.config, *configs], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_compare_trains_mixed_configs_from_scratch_with_their_optimisers(
    tmp_path, training_artifacts, monkeypatch
):
    from mmseg_diff.apis import comparing

    configs = {}

    def record_config(run_directory, compared, seed):
        configs[compared.name] = compared.cfg
        assert not compared.pretrained
        raise InputError("Skipped.")

    monkeypatch.setattr(comparing, "complete_run", record_config)
    (own := tmp_path / "own.py").write_text(SMALL_CONFIG.format(weights="missing.pth"))
    options = {"model.backbone.pretrained": False, "train_cfg.max_iters": 3}
    with pytest.raises(InputError, match="No run finished"):
        apis.compare(
            [training_artifacts.config, PSPNET, own], tmp_path / "out", cfg_options=options
        )
    rates = {name: cfg.optim_wrapper.optimizer.lr for name, cfg in configs.items()}
    assert rates == {"town": 1e-2, PSPNET: 0.01, "own": 0.123}
    assert configs[PSPNET].optim_wrapper.optimizer.type == "SGD"  # Its lr equals the town's.
    assert configs[PSPNET].param_scheduler.reference_iters == 80_000

    configs["own"].dump(tmp_path / "merged.py")
    checkpoint = read_checkpoint(apis.train(tmp_path / "merged.py", tmp_path / "run"))
    class_count = len(load_config(training_artifacts.config).legend.classes)
    assert checkpoint["state_dict"]["decode_head.conv_seg.bias"].shape == (class_count,)
