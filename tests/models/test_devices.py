"""Every model trains, tests and maps on a device other than the CPU."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from helpers import make_noise_image, read_raster, write_raster
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from second_device import DEVICE, emulate_device
from small_models import VARIANTS, build_model, make_batch, make_model_config

from mmseg_diff import apis
from mmseg_diff.engine import model_file
from mmseg_diff.evaluation import SceneMetric
from mmseg_diff.models.tuning.compilation import compile_for_training

pytestmark = pytest.mark.usefixtures("mmseg_scope")


@pytest.fixture
def second_device(device):
    """Yield CUDA or its emulation, and a context manager that forbids synchronisation."""

    @contextmanager
    def forbid_synchronisation():
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        else:
            mode.synchronisations.clear()
            yield
            assert not mode.synchronisations

    if device == "cuda":
        yield torch.device("cuda"), forbid_synchronisation
        return
    with emulate_device() as mode:
        yield DEVICE, forbid_synchronisation


def test_the_second_device_detects_mixed_devices_and_synchronisation(second_device):
    device, forbid_synchronisation = second_device
    values = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="two devices"):
        values + torch.ones(3)
    with pytest.raises((RuntimeError, AssertionError)), forbid_synchronisation():
        values.sum().item()


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_testing_and_mapping(tmp_path, variant, second_device):
    device, (name, options) = second_device[0], VARIANTS[variant]
    config = make_model_config(name, 3, True, options)
    model = build_model(config)
    model.window_size.fill_(32)
    compile_for_training(model, 0)
    model.to(device).train()
    optimiser = OptimWrapper(torch.optim.SGD(model.parameters(), 1e-4), clip_grad=dict(max_norm=1))
    assert model.train_step(make_batch(model, (32, 32)), optimiser)["loss"].isfinite()

    meta = dict(classes=["a", "b", "c"], palette=[[0, 0, 0], [9, 9, 9], [99, 99, 99]])
    image, dsm = make_noise_image((30, 40)), np.float32(make_noise_image((30, 40), 1) / 20)
    labels = PixelData(data=torch.zeros(1, 30, 40, dtype=torch.long))
    sample = SegDataSample(gt_sem_seg=labels, metainfo=dict(name="a", ori_shape=(30, 40)))
    data = dict(inputs=[torch.from_numpy(np.vstack([image, dsm]))], data_samples=[sample])
    with torch.no_grad():
        (result,) = model.eval().test_step(data)
    metric = SceneMetric()
    metric.dataset_meta = meta
    metric.process(data, [result.to_dict()])
    assert metric.results[0][1].sum() == 30 * 40

    weights = {key: value.cpu() for key, value in model.state_dict().items()}
    record = model_file.build_record(config, meta, None)
    torch.save({"state_dict": weights, model_file.RECORD_KEY: record}, tmp_path / "model.pth")
    files = (
        write_raster(tmp_path / "a.tif", image),
        tmp_path / "map.tif",
        write_raster(tmp_path / "d.tif", dsm),
    )
    layers = dict(probabilities=tmp_path / "p.tif", uncertainty=tmp_path / "u.tif")
    apis.predict(tmp_path / "model.pth", *files, **layers, device=str(device))
    expected = result.seg_logits.data.exp().cpu()
    tolerance = 0.02 if device.type == "cuda" else 1e-4  # The emulated device has no bf16.
    np.testing.assert_allclose(read_raster(tmp_path / "p.tif"), expected, atol=tolerance)


@pytest.mark.parametrize("name", ["pkdiff-fast", "pkdiff"])
def test_a_training_step_never_synchronises(name, second_device):
    device, forbid_synchronisation = second_device
    model = build_model(make_model_config(name, 3, True, {"model.decode_head.num_steps": 1})).to(
        device
    )
    settings = dict(
        optimizer=dict(type="MuonAdamW" if name == "pkdiff-fast" else "SGD"),
        clip_grad=dict(max_norm=1),
    )
    optimiser, data = build_optim_wrapper(model, settings), make_batch(model, (32, 32))
    data["inputs"] = [image.to(device) for image in data["inputs"]]
    data["data_samples"] = [sample.to(device) for sample in data["data_samples"]]
    model.train_step(data, optimiser)  # The first step computes constants.
    with forbid_synchronisation():
        log = model.train_step(data, optimiser)
    assert log["grad_norm"] > 0


@pytest.mark.parametrize(
    "loss_type",
    ["PKDLoss", "GaussianMMDLoss", "SlicedMMDLoss", "SlicedWassersteinLoss", "SoftmaxFocalLoss"],
)
def test_losses_have_the_cpus_value_and_gradient(loss_type, second_device):
    loss, results = MODELS.build(dict(type=loss_type)), []
    logits, labels = torch.randn(2, 4, 16, 16), torch.randint(4, (2, 16, 16))
    for device in ("cpu", second_device[0]):
        torch.manual_seed(0)
        value = loss(inputs := logits.to(device).requires_grad_(), labels.to(device))
        results.append([value.cpu(), torch.autograd.grad(value, inputs)[0].cpu()])
    # An absolute tolerance would be too wide for gradients of about 1e-5.
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-2 * expected.norm()
