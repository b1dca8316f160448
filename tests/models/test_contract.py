"""What holds for every model and every shipped config."""

import pytest
import torch
from helpers import REPO
from mmengine.config import Config
from mmengine.optim import OptimWrapper
from mmengine.structures import PixelData
from mmseg.registry import DATASETS, MODELS
from mmseg.structures import SegDataSample
from small_models import VARIANTS, build_model, make_batch, make_model_config

from mmseg_diff import config_path
from mmseg_diff.comparison.cost import PeakMemoryTracker, count_flops
from mmseg_diff.engine import model_file
from mmseg_diff.errors import InputError
from mmseg_diff.models.tuning.compilation import compile_for_training
from mmseg_diff.zoo import stock_model

pytestmark = pytest.mark.usefixtures("mmseg_scope")


class RecordingSGD(torch.optim.SGD):
    """Records, at each update, the parameters whose gradient is missing or not finite."""

    def __init__(self, model):
        super().__init__(model.parameters(), lr=1e-3)
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.invalid_gradients = []

    def step(self):
        items = self.trainable.items()
        self.invalid_gradients.append(
            [name for name, p in items if p.grad is None or not p.grad.isfinite().all()]
        )
        super().step()


@pytest.mark.parametrize("classes, height", [(2, False), (8, True)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_trains_saves_and_predicts(tmp_path, variant, classes, height, device):
    name, options = VARIANTS[variant]
    config = make_model_config(name, classes, height, options)
    model = build_model(config).to(device).train()
    optimiser = RecordingSGD(model)
    for ignore_all in (False, True):
        assert model.train_step(make_batch(model, ignore_all=ignore_all), OptimWrapper(optimiser))[
            "loss"
        ].isfinite()
    assert optimiser.invalid_gradients and not any(optimiser.invalid_gradients)

    model.window_size.fill_(64)
    compile_for_training(model, 0)
    record = model_file.build_record(
        config, {"classes": list("abcdefgh")[:classes], "palette": []}, None
    )
    torch.save(
        {"state_dict": model.state_dict(), model_file.RECORD_KEY: record}, tmp_path / "model.pth"
    )
    loaded = model_file.load_model(tmp_path / "model.pth", device).segmentor
    scenes = [200 * torch.rand(model.bands.channels, *shape) for shape in ((33, 101), (5, 7))]
    with torch.no_grad():
        original_results, loaded_results = model.eval().predict(scenes), loaded.predict(scenes)
    for scene, expected, actual in zip(scenes, original_results, loaded_results, strict=True):
        assert expected.seg_logits.data.shape == (classes, *scene.shape[1:])
        torch.testing.assert_close(
            expected.seg_logits.data.exp().sum(0), torch.ones(scene.shape[1:])
        )
        assert torch.equal(expected.seg_logits.data, actual.seg_logits.data)


SHIPPED_CONFIGS = sorted(
    path.relative_to(REPO / "configs").as_posix()
    for path in (REPO / "configs").rglob("*.py")
    if "_base_" not in path.parts and not path.name.startswith("folder")
)


@pytest.mark.parametrize("name", SHIPPED_CONFIGS)
def test_every_shipped_config_builds(name, monkeypatch):
    monkeypatch.setenv("MMSEG_DIFF_DATA_ROOT", "/no 'such' folder")
    cfg = Config.fromfile(config_path(name))
    model = MODELS.build(cfg.model)
    dataset_type = DATASETS.get(cfg.train_dataloader.dataset.type)
    assert getattr(model, "num_classes", 0) == len(dataset_type.LEGEND.get("classes", ()))
    with pytest.raises(InputError, match="/no 'such' folder/"):
        DATASETS.build(cfg.train_dataloader.dataset)


@pytest.mark.parametrize(
    "name, millions, tolerance",
    [("rndiff", 6.29, 0.1), ("pkdiff", 6.4, 0.1), ("baselines/unetformer", 11.7, 0.01)],
)
def test_parameter_counts_are_the_published_ones(name, millions, tolerance):
    model = build_model(Config.fromfile(config_path(f"{name}/vaihingen.py")).model)
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(
        millions * 1e6, rel=tolerance
    )


def test_unetformer_has_the_published_flops():
    assert count_flops(
        build_model(make_model_config("unetformer", 6, False)).eval()
    ) == pytest.approx(5.9e9, rel=0.05)


def test_the_paper_recipe_updates_after_each_stage_in_constant_memory():
    peaks = {}
    for steps in (2, 6):
        model = build_model(
            make_model_config("pkdiff", 3, True, {"model.decode_head.num_steps": steps})
        )
        optimiser, data = RecordingSGD(model), make_batch(model, (32, 32))
        with PeakMemoryTracker() as memory:
            model.train_step(data, OptimWrapper(optimiser))
        peaks[steps] = memory.peak
        assert len(optimiser.invalid_gradients) == 3 * steps
    assert peaks[6] < 1.02 * peaks[2]


@pytest.mark.parametrize("name, encodings", [("pkdiff", 3), ("pkdiff-fast", 1)])
def test_inference_encodes_outside_the_loop(name, encodings):
    model, calls = (
        build_model(make_model_config(name, 3, True, {"model.decode_head.num_steps": 4})).eval(),
        [],
    )
    model.backbone.register_forward_hook(lambda *_: calls.append(1))
    model(torch.zeros(1, 4, 64, 64))
    assert len(calls) == encodings


def test_training_and_inference_run_the_same_recursion(monkeypatch):
    from mmseg_diff.diffusion.noise import repeat_pattern
    from mmseg_diff.models.heads import recursive

    model = build_model(make_model_config("pkdiff", 3, True, {"model.tuned": False}))
    data, patterns, state = (
        model.data_preprocessor(make_batch(model, (32, 32)), True),
        model.draw_noise(),
        None,
    )
    monkeypatch.setattr(
        recursive,
        "draw_training_noise",
        lambda seeds, draw_index, shape, _: repeat_pattern(patterns[draw_index], 2, shape[1:]),
    )
    for stages in model.decode_head.list_updates():
        _, state = model(**data, mode="denoise", stages=stages, state=state)
    torch.testing.assert_close(state.prediction.log(), model(data["inputs"]))


def test_batch_size_one_raises_a_config_error():
    model = build_model(make_model_config("pspnet", 3, False, {"model.backbone.pretrained": False}))
    data = {key: values[:1] for key, values in make_batch(model).items()}
    with pytest.raises(InputError, match="batch size of 2 or more"):
        model.train_step(data, OptimWrapper(RecordingSGD(model)))


def test_plain_pspnet_trains_with_pkd_added():
    config = stock_model("pspnet/pspnet_r18b-d8_4xb2-80k_cityscapes-512x1024.py")
    config.update(
        type="EncoderDecoder",
        pretrained=None,
        data_preprocessor=dict(type="SegDataPreProcessor", size=(32, 32)),
    )
    config["decode_head"]["loss_decode"] = [dict(type="PKDLoss")]
    model = build_model(Config(config))
    labels = PixelData(data=torch.zeros(1, 32, 32, dtype=torch.long))
    data = dict(
        inputs=list(torch.rand(2, 3, 32, 32)),
        data_samples=[SegDataSample(gt_sem_seg=labels) for _ in range(2)],
    )
    optimiser = OptimWrapper(torch.optim.Adam(model.parameters(), 3e-3))
    losses = [model.train_step(data, optimiser)["decode.loss_pkd"] for _ in range(8)]
    assert losses[-1] < 0.5 * losses[0]
