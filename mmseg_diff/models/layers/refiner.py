"""Sharpening a coarse class map with the image's own edges."""

from torch import Tensor, nn

from mmseg_diff.resampling import resize


class Refiner(nn.Module):
    """Adds a correction at stride 2, from the pixels, the finest features and the logits."""

    def __init__(
        self, image_channels: int, feature_channels: int, num_classes: int, channels: int = 16
    ) -> None:
        super().__init__()
        self.detail = nn.Conv2d(image_channels, channels, 4, stride=2, padding=1)
        self.context = nn.Conv2d(feature_channels, channels, 1)
        self.classes = nn.Conv2d(num_classes, channels, 1)
        self.correction = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, num_classes, 1),
        )

    def forward(self, inputs: Tensor, features: Tensor, logits: Tensor) -> Tensor:
        detail = self.detail(inputs)
        context = resize(self.context(features), logits.shape[2:]) + self.classes(logits.exp())
        size = detail.shape[2:]
        return resize(logits, size) + self.correction(detail + resize(context, size))
