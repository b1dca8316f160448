import numpy as np
import pytest
import torch
from mmengine.config import Config
from scipy import ndimage, special
from sklearn.cluster import KMeans
from small_models import build_model, make_model_config
from torch.utils.flop_counter import FlopCounterMode

from mmseg_diff import config_path
from mmseg_diff.models.ddpm import DDPM
from mmseg_diff.models.layers.acm import cluster_features
from mmseg_diff.models.layers.height_attention import HeightAttention, SobelGate, apply_sobel
from mmseg_diff.models.layers.kmeans import (
    choose_cluster_count,
    compute_gap_statistic,
    compute_inertia,
    initialise_centroids,
    run_kmeans,
)
from mmseg_diff.models.layers.linear_attention import (
    apply_cross_bridge_attention,
    apply_linear_attention,
)
from mmseg_diff.models.layers.selective_kernel import SelectiveKernel
from mmseg_diff.models.necks.cadef import CADEFNeck
from mmseg_diff.models.necks.cbla import CBLANeck


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_the_sobel_gate_against_scipy():
    gate, height = SobelGate().double(), torch.randn(1, 1, 9, 11, dtype=torch.float64)
    gate.conv.weight.normal_()
    slopes = [ndimage.sobel(height[0, 0].numpy(), axis, mode="nearest") for axis in (1, 0)]
    magnitude = np.sqrt(slopes[0] ** 2 + slopes[1] ** 2 + 1e-12)
    mixed = ndimage.correlate(magnitude, gate.conv.weight[0, 0].numpy(), mode="constant")
    np.testing.assert_allclose(
        gate(apply_sobel(height))[0, 0], special.expit(mixed + gate.conv.bias.item())
    )


@pytest.mark.parametrize("gated", [True, False])
def test_height_attention_for_one_pixel_by_equations_13_to_18(gated):
    layer = HeightAttention(6, 3, window=4, heads=1, gated=gated)
    image, embedded, height = (
        torch.randn(1, 6, 8, 10),
        torch.randn(1, 3, 8, 10),
        torch.randn(1, 1, 8, 10),
    )
    slopes, (y, x) = apply_sobel(height), (5, 2)

    def compute_encoding(row, column):
        position = torch.tensor([row % 4, column % 4]) / 4
        return layer.encoding(
            torch.cat([position, height[0, :, row, column], slopes[0, :, row, column]])
        )

    scores, values = [], []
    for row in range(4, 8):
        for column in range(4):
            key, value = layer.key_value(embedded[0, :, row, column]).chunk(2)
            bias = (
                layer.offset_bias[y - row + 3, x - column + 3]
                + compute_encoding(y, x)[:8] @ compute_encoding(row, column)[8:]
            )
            scores.append(layer.query(image[0, :, y, x]) @ key / 6**0.5 + bias)
            values.append(value)
    weight = layer.gate(slopes)[0, 0, y, x] if gated else 1
    expected = image[0, :, y, x] + weight * (torch.stack(scores).softmax(0) @ torch.stack(values))
    torch.testing.assert_close(layer(image, embedded, height)[0, :, y, x], expected)


def test_cadef_features_depend_on_height_magnitude(mmseg_scope):
    """A bias-free convolution before a per-sample norm gave both the same height embedding."""
    model = build_model(make_model_config("pkdiff", 3, True)).eval()
    heights = torch.zeros(2, 1, 32, 32)
    heights[0, :, 8:24, 8:24], heights[1, :, 8:24, 8:24] = 3, 15
    inputs = model.normalise(torch.cat([torch.full((2, 3, 32, 32), 110.0), heights], 1))
    with torch.no_grad():
        for low, high in [model.neck.embeddings[0](inputs[:, -1:]), *model.encode(inputs)]:
            assert (low - high).norm() > 0.1 * low.norm()


def test_the_cadef_ablation_keeps_every_other_weight(mmseg_scope):
    paths = ("pkdiff/vaihingen.py", "ablations/pkdiff/no_cadef.py")
    full, ablated = (
        build_model(Config.fromfile(config_path(path)).model).state_dict() for path in paths
    )
    assert ablated.keys() < full.keys()
    assert all(full[name].shape == weight.shape for name, weight in ablated.items())


def test_both_attentions_equal_their_equations_formed_naively():
    q, k, v = torch.randn(3, 50, 8, dtype=torch.float64)
    rho_q, rho_k = q.softmax(1), k.softmax(0)
    torch.testing.assert_close(apply_linear_attention(q.T, k.T, v.T).T, (rho_q @ rho_k.T) @ v)
    bridge = rho_q @ rho_q.T
    torch.testing.assert_close(
        apply_cross_bridge_attention(q.T, k.T, v.T).T, rho_q @ rho_k.T @ bridge @ v * 8 / 50
    )


def test_cbla_does_not_grow_with_the_window():
    q, k, v = torch.randn(3, 8, 50)
    fourfold = apply_cross_bridge_attention(q.repeat(1, 4), k.repeat(1, 4), v.repeat(1, 4))
    torch.testing.assert_close(fourfold[:, :50], apply_cross_bridge_attention(q, k, v))


@pytest.mark.parametrize("neck_type", [CBLANeck, CADEFNeck])
def test_neck_flops_are_linear_in_pixels(neck_type):
    neck = neck_type([8, 8, 8]).eval()

    def count_flops(side):
        features = [torch.zeros(1, 8, side // stride, side // stride) for stride in (4, 8, 16)]
        with FlopCounterMode(display=False) as counter:
            neck(features, *[torch.zeros(1, 1, side, side)] * (neck_type is CADEFNeck))
        return counter.get_total_flops()

    assert count_flops(512) / count_flops(128) == pytest.approx(16, rel=0.05)


def make_clustered_points(count, depth=6):
    centres = 12 * torch.eye(depth)[:count]
    return centres.repeat(80, 1) + torch.randn(80 * count, depth)


def test_kmeans_reaches_scikit_learns_inertia():
    points = torch.randn(3, 400, 5, dtype=torch.float64)
    initial_centroids = initialise_centroids(points, 4)
    for actual, values, centres in zip(
        compute_inertia(points, run_kmeans(points, initial_centroids, 100)),
        points,
        initial_centroids,
        strict=True,
    ):
        reference = KMeans(4, init=centres.numpy(), n_init=1, tol=0).fit(values.numpy())
        assert actual.item() == pytest.approx(reference.inertia_)


def test_kmeans_handles_a_constant_image():
    centroids, cluster_indices = cluster_features(torch.full((2, 4, 6, 6), 3.0), 5)
    assert (centroids == 3).all() and not cluster_indices.any()


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_the_gap_statistic_recovers_the_cluster_count(count):
    assert (
        choose_cluster_count(
            *compute_gap_statistic(make_clustered_points(count), 7, reference_count=5)
        )
        == count
    )


def test_selective_kernel_by_equation_10():
    layer, maps = SelectiveKernel(8).eval(), torch.randn(2, 8, 6, 6)
    branches = torch.stack([branch(maps) for branch in layer.branches], 1)
    weights = layer.choose(branches.sum(1).mean((2, 3))).view(2, 2, 8, 1, 1).softmax(1)
    torch.testing.assert_close(layer(maps), (weights * branches).sum(1))


def test_the_ddpms_features_are_its_up_blocks_in_one_batch():
    ddpm, images = DDPM(3, (8, 8, 16, 16), layers=1).eval(), torch.randn(2, 3, 32, 24)
    batch_sizes, block_outputs = [], []
    ddpm.unet.conv_in.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(inputs[0]))
    )
    features = ddpm.features(images)
    assert batch_sizes == [6]
    for block in ddpm.unet.up_blocks:
        block.resnets[-1].register_forward_hook(lambda *call: block_outputs.append(call[-1]))
    for step in (50, 100, 400):
        ddpm(images, ddpm.pattern[:, :32, :24], torch.tensor([step, step]))
    expected = [torch.cat(block_outputs[level::4], 1) for level in (3, 2, 1, 0)]
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*meta parameter")
def test_a_pretrained_encoder_has_zero_height_weights_on_any_device(monkeypatch):
    from mmseg_diff.models.backbones import timm_encoder

    sizes = dict(model_name="convnext_atto", depths=(1, 1, 1, 1))
    source = timm_encoder.TimmEncoder(**sizes)
    monkeypatch.setattr(
        timm_encoder, "_fetch_weights", lambda *_, **__: source.network.state_dict()
    )
    encoder = timm_encoder.TimmEncoder(in_channels=4, optical_bands=3, **sizes)
    encoder.init_weights()
    pixels = torch.randn(1, 4, 32, 32)
    torch.testing.assert_close(encoder(pixels), source(pixels[:, :3]))
    encoder.to("meta").init_weights()  # The runner moves a model to its GPU first.


def test_a_half_size_encoder_equals_timm_on_the_pooled_image():
    import timm

    from mmseg_diff.errors import ConfigError
    from mmseg_diff.models import TimmEncoder

    encoder = TimmEncoder("convnext_atto", half_size=True, depths=(1, 1, 1, 1))
    reference = timm.create_model("convnext_atto", depths=(1, 1, 1, 1))
    weights = {key.replace("_", ".", 1): v for key, v in encoder.network.state_dict().items()}
    assert not reference.load_state_dict(weights, strict=False).unexpected_keys
    image = torch.randn(1, 3, 64, 96)
    pooled = torch.nn.functional.avg_pool2d(image, 2)
    stages = reference.forward_intermediates(pooled, [0, 1, 2], intermediates_only=True)
    levels = encoder(image)
    torch.testing.assert_close(levels, [reference.stem(image), *stages], atol=1e-4, rtol=0)
    assert [level.shape[1:] for level in levels] == [
        (width, 64 // stride, 96 // stride)
        for width, stride in zip(encoder.feature_channels, (4, 8, 16, 32), strict=True)
    ]
    with pytest.raises(ConfigError, match=r"half_size.*resnet10t"):
        TimmEncoder("resnet10t", half_size=True)
