"""A classifier of single pixels on a frozen vision transformer, which propagates sparse labels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmseg_diff.geo.bands import Bands
from mmseg_diff.models.backbones.timm_encoder import create_pretrained_model
from mmseg_diff.models.preprocessor import ScenePreprocessor
from mmseg_diff.models.tuning.precision import autocast
from mmseg_diff.resampling import resize

_HIDDEN_WIDTH, _MAX_DETAIL_CHANNELS = 128, 16
_STEP_COUNT, _BATCH_SIZE, _LEARNING_RATE = 1500, 256, 5e-3
_TOKEN_GAIN, _TOKEN_DROPOUT = 0.3, 0.5


class FeatureProbe(nn.Module):
    """A pixel's class from the tokens around it, and from its own values and local texture.

    The tokens recognise the object, and the local values place its edges. Only a two-layer
    perceptron is trained.

    Args:
        model_name: A vision transformer of timm.
    """

    def __init__(self, model_name: str, bands: Bands, class_count: int) -> None:
        super().__init__()
        self.preprocessor, self._class_count = ScenePreprocessor(bands), class_count
        self.encoder = create_pretrained_model(model_name, dynamic_img_size=True).eval()
        # The transformer takes three bands. Many bands are sampled evenly for the details too.
        self._colour_indices = [min(index, bands.optical - 1) for index in range(3)]
        self._detail_indices = _sample_indices(bands.channels, _MAX_DETAIL_CHANNELS)

    def _normalise_pixels(self, pixels: Tensor) -> Tensor:
        return self.preprocessor.normalise(pixels[None].to(self.preprocessor.mean.device))

    @torch.no_grad()
    def compute_tokens(self, pixels: Tensor) -> Tensor:
        """Return (1, width, rows, columns) features of (channels, H, W) pixels in their units."""
        image, patch_size = self._normalise_pixels(pixels), self.encoder.patch_embed.patch_size[0]
        size = [max(round(side / patch_size), 1) * patch_size for side in image.shape[2:]]
        with autocast(image.device, True):
            (tokens,) = self.encoder.forward_intermediates(
                resize(image[:, self._colour_indices], size), 1, norm=True, intermediates_only=True
            )
        return tokens.float()

    def _compute_details(self, pixels: Tensor) -> Tensor:
        """Return each channel, its means at two scales and its local standard deviation."""
        values = self._normalise_pixels(pixels)[:, self._detail_indices]
        variance = _average_locally(values.square(), 5) - _average_locally(values, 5).square()
        means = [_average_locally(values, size) for size in (3, 9)]
        return torch.cat([values, *means, 3 * variance.clamp(min=0).sqrt()], 1)

    def sample_features(
        self, pixels: Tensor, tokens: Tensor, rows: Tensor, columns: Tensor
    ) -> Tensor:
        """Return the (n, features) inputs of the classifier at these pixels."""
        height, width = pixels.shape[1:]
        points = torch.stack([(columns + 0.5) / width, (rows + 0.5) / height], 1) * 2 - 1
        sampled_tokens = F.grid_sample(
            tokens, points[None, None].to(tokens), padding_mode="border", align_corners=False
        )
        details = self._compute_details(pixels)[0, :, rows, columns]
        return torch.cat([sampled_tokens[0, :, 0], details]).T

    @torch.enable_grad()
    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Train the classifier on (n, features) samples, with rare classes drawn more often."""
        width = self.encoder.num_features
        self._mean = features[:, :width].mean(0)
        self._gain = _TOKEN_GAIN / features[:, :width].std(0, correction=0).clamp(min=0.1)
        self.token_layer = nn.Linear(width, _HIDDEN_WIDTH, bias=False)
        self.detail_layer = nn.Linear(features.shape[1] - width, _HIDDEN_WIDTH)
        self.output_layer = nn.Linear(_HIDDEN_WIDTH, self._class_count)
        layers = nn.ModuleList([self.token_layer, self.detail_layer, self.output_layer])
        optimiser = torch.optim.AdamW(layers.to(features.device).parameters(), weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, _STEP_COUNT)
        weights = labels.bincount().double().pow(-0.25)[labels]
        batches = weights.multinomial(_STEP_COUNT * _BATCH_SIZE, replacement=True)
        for indices in batches.split(_BATCH_SIZE):
            tokens, details = features[indices].tensor_split([width], 1)
            tokens = F.dropout((tokens - self._mean) * self._gain, _TOKEN_DROPOUT)
            logits = self._classify_features(self.token_layer(tokens), details)
            optimiser.zero_grad()
            F.cross_entropy(logits, labels[indices]).backward()
            optimiser.step()
            schedule.step()

    def _classify_features(self, token_projection: Tensor, details: Tensor) -> Tensor:
        return self.output_layer((token_projection + self.detail_layer(details)).relu())

    @torch.no_grad()
    def forward(self, pixels: Tensor, tokens: Tensor) -> Tensor:
        """Return (C, H, W) probabilities."""
        # The linear layer commutes with interpolation, so it runs on the few tokens.
        projection = self.token_layer((tokens.movedim(1, -1) - self._mean) * self._gain)
        projection = resize(projection.movedim(-1, 1), pixels.shape[1:]).movedim(1, -1)
        logits = self._classify_features(projection, self._compute_details(pixels).movedim(1, -1))
        return logits[0].softmax(-1).movedim(-1, 0)


def _sample_indices(length: int, max_count: int) -> list[int]:
    return torch.linspace(0, length - 1, min(length, max_count)).round().long().tolist()


def _average_locally(maps: Tensor, size: int) -> Tensor:
    padded = F.pad(maps, [size // 2] * 4, mode="replicate")
    return F.avg_pool2d(F.avg_pool2d(padded, (size, 1), 1), (1, size), 1)
