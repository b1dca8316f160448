"""Every model learns a tiny task, of which one part can be solved only from height."""

import pytest
import torch
from mmengine.optim import OptimWrapper
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from small_models import build_model, make_model_config

from mmseg_diff.zoo import MODEL_BASES

pytestmark = pytest.mark.usefixtures("mmseg_scope")

# RNDiff and P-MSDiff must first learn to copy the noisy state to their output.
UPDATE_COUNTS = {"rndiff": 130, "pmsdiff": 170, "pidnet": 100}
SINGLE_STAGE = {"decode_head.num_steps": 1, "decode_head.strides": (1,)}
NARROW_TIMM = {"backbone.model_name": "resnet10t", "backbone.channels": (8, 8, 16, 16)}
NARROW_CONVNEXT = {"backbone.depths": (1, 1, 1, 1), "backbone.dims": (16, 16, 32, 32)}
NARROW_RESNET = {
    "backbone.base_channels": 8,
    "backbone.stem_channels": 8,
    "decode_head.in_channels": 64,
    "decode_head.channels": 32,
    "auxiliary_head.in_channels": 32,
}
NARROW_TWO_BRANCH = {
    "backbone.channels": 8,
    "backbone.ppm_channels": 8,
    "decode_head.in_channels": 32,
    "decode_head.channels": 16,
}
OPTIONS = {
    **dict.fromkeys(["pkdiff", "rndiff", "pmsdiff"], SINGLE_STAGE),
    **{f"pkdiff-fast{suffix}": NARROW_CONVNEXT for suffix in ("", "-small", "-large")},
    "one-pass": NARROW_CONVNEXT,
    "unetformer": NARROW_TIMM,
    "unetplusplus": NARROW_TIMM | {"neck.channels": (16,) * 5},
    "pspnet": NARROW_RESNET,
    "deeplabv3plus": NARROW_RESNET | {"decode_head.c1_in_channels": 8},
    **dict.fromkeys(["pidnet", "ddrnet"], NARROW_TWO_BRANCH),
    "segnext": {"backbone.depths": [1] * 4, "decode_head.ham_kwargs.MD_R": 4},
    "lulc-segnet": {
        "backbone.cnn.channels": (16,) * 4,
        "backbone.acm_channels": 16,
        "decode_head.in_channels": 16,
        "decode_head.channels": 16,
    },
}


def draw_batch(side):
    """Bit 0 of the class is the colour of a half. Bit 1 is a flat roof of 3 or of 15 m.

    Each crop has one height, so a network that normalises each sample's height cannot succeed.
    """
    is_red = torch.randint(2, (4, 1, 1, 2)).repeat_interleave(side // 2, 3).expand(-1, -1, side, -1)
    is_tall = torch.tensor([0, 1, 0, 1]).view(4, 1, 1, 1).expand(-1, -1, side, side)
    image = (
        60
        + 100 * torch.cat([is_red, 1 - is_red, 0 * is_red], 1)
        + 20 * torch.rand(4, 3, side, side)
    )
    return torch.cat([image, 3 + 12 * is_tall], 1), is_red + 2 * is_tall


@pytest.mark.parametrize("name", MODEL_BASES)
def test_a_model_learns_colour_and_height(name, device):
    options = {f"model.{key}": value for key, value in OPTIONS.get(name, {}).items()}
    model = build_model(make_model_config(name, 4, True, options)).to(device).train()
    side, update_count = model.data_preprocessor.size_divisor, UPDATE_COUNTS.get(name, 50)
    side = max(side, 64 if name in ("pidnet", "ddrnet") else 16)  # Their stride is 8.
    optimiser = OptimWrapper(torch.optim.Adam(model.parameters(), betas=(0.8, 0.95), fused=True))
    for step in range(update_count):
        optimiser.optimizer.param_groups[0]["lr"] = 8e-3 * (1 - step / update_count)
        inputs, labels = draw_batch(side)
        samples = [SegDataSample(gt_sem_seg=PixelData(data=label)) for label in labels]
        model.train_step(dict(inputs=inputs, data_samples=samples), optimiser)
    inputs, labels = (
        torch.cat(parts) for parts in zip(draw_batch(side), draw_batch(side), strict=True)
    )
    with torch.no_grad():
        predicted = model.eval()(inputs).argmax(1, keepdim=True).cpu()
    colour_accuracy = (predicted % 2 == labels % 2).float().mean()
    height_accuracy = (predicted // 2 == labels // 2).float().mean()
    assert min(colour_accuracy, height_accuracy) > 0.8, (colour_accuracy, height_accuracy)
