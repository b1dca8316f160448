"""A timm model as a feature pyramid."""

from collections.abc import Sequence
from typing import Any

import timm
from mmengine.model import BaseModule
from mmengine.registry import WEIGHT_INITIALIZERS
from mmseg.registry import MODELS
from torch import Tensor, nn

from mmseg_diff.errors import ConfigError, DownloadError
from mmseg_diff.models.stems import adapt_stem_weights
from mmseg_diff.resampling import resize

# A variant has a name of its own, so that a config which sets another model_name drops its options.
_VARIANTS = {"convnext_atto_shallow": ("convnext_atto.d2_in1k", {"depths": (1, 1, 3, 1)})}


def create_pretrained_model(model_name: str, **options: Any) -> Any:
    try:
        return timm.create_model(model_name, pretrained=True, **options)
    except (OSError, RuntimeError) as error:
        raise DownloadError(
            f"The pretrained weights of {model_name} could not be fetched from huggingface.co "
            f"({error}). Connect once, or copy the Hugging Face cache from a machine that has."
        ) from error


def _fetch_weights(model_name: str, **options: Any) -> dict[str, Tensor]:
    try:
        return create_pretrained_model(model_name, **options).state_dict()
    except DownloadError as error:
        raise DownloadError(
            f"{error} To train from scratch, pass --cfg-options model.backbone.pretrained=False."
        ) from error


@WEIGHT_INITIALIZERS.register_module()
class TimmWeights:
    """An ``init_cfg`` that loads a timm model's weights, for any band count.

    It fits ``TIMMBackbone``, and a backbone with timm's parameter names, such as ``ResNet``.

    Args:
        checkpoint_path: A local file to load instead of the download.
        options: Further arguments of the timm architecture.
    """

    def __init__(self, model_name: str, checkpoint_path: str = "", **options: Any) -> None:
        self.model_name, self.checkpoint_path, self.options = model_name, checkpoint_path, options

    def __call__(self, backbone: nn.Module) -> None:
        network: Any = getattr(backbone, "timm_model", backbone)
        if self.checkpoint_path:
            weights = timm.models.load_state_dict(self.checkpoint_path)
        else:
            weights = _fetch_weights(self.model_name, **self.options)
        expected_keys = network.state_dict().keys()  # The backbone has no classifier.
        band_count = next(m for m in network.modules() if isinstance(m, nn.Conv2d)).in_channels
        with adapt_stem_weights(network, band_count, band_count):
            network.load_state_dict({key: weights[key] for key in weights if key in expected_keys})
        if network is not backbone:
            network.is_init = True  # Otherwise mmengine calls timm's init_weights afterwards.


@MODELS.register_module()
class TimmEncoder(BaseModule):
    """Unlike mmseg's ``TIMMBackbone``, this fetches weights only at the start of a new run.

    Testing and mapping therefore need no network.

    Args:
        model_name: One of timm's, or ``convnext_atto_shallow``, which has half of Atto's blocks.
        optical_bands: How many of the bands are not height. The segmentor sets it.
        sees_height: Take the height as a band even where the neck fuses it too.
        half_size: Run a ConvNeXt's first three stages on the image at half size, in place of
            ``out_indices``. Its stem alone, at full size, gives the level at stride 4.
        options: Further arguments of the timm architecture, such as ``drop_path_rate``. With
            smaller ``depths``, each stage takes the pretrained weights of its first blocks.
    """

    def __init__(
        self,
        model_name: str,
        in_channels: int = 3,
        pretrained: bool = True,
        out_indices: Sequence[int] = (-4, -3, -2, -1),
        optical_bands: int | None = None,
        sees_height: bool = False,
        half_size: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        model_name, variant_options = _VARIANTS.get(model_name, (model_name, {}))
        options = variant_options | options
        self.model_name, self.pretrained, self.half_size = model_name, pretrained, half_size
        out_indices = (0, 1, 2) if half_size else out_indices
        self.in_channels, self.optical_bands = in_channels, optical_bands or in_channels
        self._options = {"out_indices": tuple(out_indices), **options, "features_only": True}
        self.network = timm.create_model(model_name, in_chans=in_channels, **self._options)
        self.feature_channels = self.network.feature_info.channels()
        if half_size:
            if not model_name.startswith("convnext") or hasattr(self.network, "stem_2"):
                raise ConfigError(
                    "backbone.half_size",
                    f"requires a ConvNeXt with a patch stem, and model_name is {model_name}. "
                    "Set it to False.",
                )
            self.feature_channels.insert(0, self.feature_channels[0])

    def init_weights(self) -> None:
        if not self.pretrained:
            return
        options = {key: value for key, value in self._options.items() if key != "depths"}
        weights = _fetch_weights(self.model_name, in_chans=self.optical_bands, **options)
        expected_keys = self.network.state_dict().keys()
        with adapt_stem_weights(self.network, self.in_channels, self.optical_bands):
            self.network.load_state_dict({k: v for k, v in weights.items() if k in expected_keys})

    def forward(self, image: Tensor) -> list[Tensor]:
        if not self.half_size:
            return self.network(image)
        # At a factor of 2, this equals average pooling and is faster.
        levels = self.network(resize(image, [side // 2 for side in image.shape[2:]]))
        return [self.network.stem_1(self.network.stem_0(image)), *levels]
