"""Testing, resuming and fine-tuning build the network that a checkpoint describes."""

import pytest
import torch
from helpers import RGB, read_weights, run_mmseg_tool
from mmengine.config import Config

from mmseg_diff import apis, config_path
from mmseg_diff.checkpoints import read_checkpoint
from mmseg_diff.engine.model_file import build_record, load_model
from mmseg_diff.errors import InputError
from mmseg_diff.models.record import serialise_config
from mmseg_diff.models.record_merge import identify_model, merge_record
from mmseg_diff.zoo import MODEL_BASES

pytestmark = pytest.mark.usefixtures("mmseg_scope")


def load_model_config(name, options=()):
    cfg = Config.fromfile(config_path(MODEL_BASES[name]))
    cfg.merge_from_dict({"model.bands": RGB, "model.decode_head.num_classes": 3, **dict(options)})
    return cfg.model


@pytest.mark.parametrize("version", [1, 2, 3])
def test_no_job_builds_an_unregistered_type(tmp_path, training_artifacts, version):
    from mmseg.apis import init_model

    checkpoint, marker = (
        read_checkpoint(training_artifacts.model.parent / "iter_60.pth"),
        tmp_path / "marker",
    )
    checkpoint["mmseg_diff"]["format"] = version
    checkpoint["mmseg_diff"]["model"]["neck"] = dict(type="os.mkdir", path=str(marker))
    torch.save(checkpoint, path := tmp_path / "iter_60.pth")
    jobs = [
        lambda: apis.test(training_artifacts.config, path, tmp_path / "test"),
        lambda: apis.test(training_artifacts.config, path, tmp_path / "test", tta=True),
        lambda: apis.train(training_artifacts.config, tmp_path, resume=True),
        lambda: apis.train(
            training_artifacts.config, tmp_path / "tune", cfg_options={"load_from": str(path)}
        ),
        lambda: init_model(str(training_artifacts.config), str(path), "cpu"),
        lambda: run_mmseg_tool(
            "test.py", training_artifacts.config, path, "--work-dir", tmp_path / "stock"
        ),
    ]
    for job in jobs:
        with pytest.raises(InputError, match=r"'os\.mkdir', which is not a registered"):
            job()
    assert not marker.exists()


def test_the_record_sets_the_network_and_the_config_sets_explicit_run_settings():
    stored_options = {
        "model.backbone.channels": 16,
        "model.decode_head.num_steps": 3,
        "model.decode_head.herd": None,
        "model.test_cfg.overlap": 0.25,
    }
    stored = serialise_config(load_model_config("pkdiff", stored_options))
    merged = merge_record(load_model_config("pkdiff"), stored, "a.pth")
    assert serialise_config(merged) == stored
    assert merged["decode_head"]["loss_decode"]["type"] == "PKDLoss"

    explicit_options = {
        "model.decode_head.num_steps": 8,
        "model.test_cfg.crop_size": 96,
        "model.tuned": False,
    }
    config = load_model_config("pkdiff", explicit_options | {"model.backbone.channels": 64})
    merged = merge_record(config, stored, "a.pth")
    assert (merged["backbone"]["channels"], merged["decode_head"]["num_steps"]) == (16, 8)
    assert merged["test_cfg"] == dict(overlap=0.25, blend="even", crop_size=96)
    assert merged["tuned"] is False

    merged = merge_record(config, stored, "a.pth", {"decode_head.num_steps": 64})
    assert merged["decode_head"]["num_steps"] == 64


@pytest.mark.parametrize("name", ["rndiff/vaihingen", "ablations/pkdiff/no_cadef_no_herd"])
def test_the_record_overrides_the_defaults_of_a_benchmark_config(name):
    cfg = Config.fromfile(config_path(f"{name}.py"))
    config = cfg.to_dict()["model"]
    cfg.merge_from_dict({"model.decode_head.num_steps": 3, "model.test_cfg.overlap": 0.1})
    merged = merge_record(config, serialise_config(cfg.model), "a.pth")
    assert (merged["decode_head"]["num_steps"], merged["test_cfg"]["overlap"]) == (3, 0.1)


def test_a_record_cannot_make_a_component_load_a_file(tmp_path, training_artifacts):
    checkpoint, path = read_checkpoint(training_artifacts.model), tmp_path / "model.pth"
    backbones = {
        "not a registered": dict(type="mmpretrain.HuggingFaceClassifier"),
        "would be fetched": dict(type="TimmEncoder", model_name=f"local-dir:{tmp_path}"),
    }
    for message, backbone in backbones.items():
        checkpoint["mmseg_diff"]["model"]["backbone"] = backbone
        torch.save(checkpoint, path)
        with pytest.raises(InputError, match=message):
            load_model(path)
    # mmseg's losses unpickle a class_weight that is a path.
    loss = dict(type="CrossEntropyLoss", class_weight="weights.pkl")
    assert serialise_config(loss) == dict(type="CrossEntropyLoss")


def test_a_type_that_the_config_names_is_allowed():
    config = load_model_config("pkdiff-fast", {"model.neck.type": "my_package.MyNeck"})
    assert merge_record(config, serialise_config(config), "a.pth") == config


@pytest.mark.parametrize("name", MODEL_BASES)
def test_a_model_with_changed_settings_is_identified(name):
    options = {"model.decode_head.num_steps": 3, "model.test_cfg.overlap": 0.1}
    assert identify_model(serialise_config(load_model_config(name, options))) == name


def test_a_narrowed_default_of_release_0_2_is_not_the_small_model():
    options = {
        "model.backbone.model_name": "convnext_atto.d2_in1k",
        "model.decode_head.denoiser.channels": 16,
        "model.decode_head.refiner.channels": 8,
    }
    assert identify_model(load_model_config("pkdiff-fast", options)) == "pkdiff-fast"


def test_a_config_of_another_model_tests_the_checkpoints_network(tmp_path, training_artifacts):
    config = apis.init(training_artifacts.data, tmp_path / "other.py", "unetformer")
    expected = apis.test(training_artifacts.config, training_artifacts.model, tmp_path)
    assert apis.test(config, training_artifacts.model, tmp_path) == pytest.approx(expected, abs=0.1)


def test_fine_tuning_keeps_the_checkpoints_network(tmp_path, training_artifacts):
    config = apis.init(
        training_artifacts.data,
        tmp_path / "c.py",
        iters=1,
        batch_size=2,
        start_from=training_artifacts.model,
    )
    options = {"optim_wrapper.optimizer.lr": 0.0, "train_dataloader.dataset.window_size": 64}
    actual = read_weights(apis.train(config, tmp_path, cfg_options=options))
    for key, expected in read_weights(training_artifacts.model).items():
        assert "running" in key or "batches" in key or torch.equal(actual[key], expected), key


def test_init_chooses_the_model_of_the_checkpoint(tmp_path, training_artifacts):
    record = build_record(load_model_config("pmsdiff"), {}, None)
    torch.save({"state_dict": {}, "mmseg_diff": record}, path := tmp_path / "model.pth")
    assert (
        "pmsdiff/folder.py"
        in apis.init(training_artifacts.data, tmp_path / "a.py", start_from=path).read_text()
    )
    with pytest.raises(InputError, match="holds a pmsdiff model"):
        apis.init(training_artifacts.data, tmp_path / "b.py", "rndiff", start_from=path)


def test_mmsegs_tools_refuse_other_band_statistics(training_artifacts):
    from mmseg.apis import init_model

    with pytest.raises(InputError, match="was trained with bands"):
        init_model(
            str(training_artifacts.config),
            str(training_artifacts.model),
            "cpu",
            {"model.bands.mean": [0, 0, 0]},
        )
