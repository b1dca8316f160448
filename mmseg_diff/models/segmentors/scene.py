"""Any mmseg backbone and head, on any bands, with whole scenes going through our stitcher."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, override

import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from mmseg_diff.config_values import build_from_config
from mmseg_diff.errors import ConfigError
from mmseg_diff.limits import MAX_CLASSES
from mmseg_diff.models.part_inputs import configure_backbone, configure_part, list_part_parameters
from mmseg_diff.models.preprocessor import ScenePreprocessor
from mmseg_diff.models.pretrained import guard_weight_loading, select_weights
from mmseg_diff.models.segmentors.predictor import WindowPredictor
from mmseg_diff.models.segmentors.rebuilding import RebuildableModel
from mmseg_diff.models.segmentors.stitching import predict_scene_classes, predict_scenes
from mmseg_diff.models.segmentors.training_step import run_training_step
from mmseg_diff.models.stems import resize_hard_coded_stem
from mmseg_diff.models.stock_settings import resolve_input_settings, translate_test_config
from mmseg_diff.models.tuning.convolutions import tune_convolutions
from mmseg_diff.tiling.rescale import Magnification
from mmseg_diff.tiling.settings import WindowSettings


@MODELS.register_module()
class SceneSegmentor(RebuildableModel, EncoderDecoder):
    """An ``EncoderDecoder`` whose inputs are pixels in their own units.

    Height goes to a neck that takes it, such as ``CADEFNeck``, and otherwise to the backbone as
    a last band. ``part_inputs.py`` describes the arguments that each part is given.

    Args:
        bands: The fields of :class:`Bands`. A ``SegDataPreProcessor`` in ``data_preprocessor``
            can replace them, and must otherwise agree with them.
        tuned: Use bf16 and channels-last where they are faster. False is plain float32 eager.
        compile: True, False, or ``"auto"`` to compile where the job is long enough.
        test_cfg: See :class:`WindowSettings`.
    """

    window_size: Tensor
    train_step = run_training_step

    def __init__(
        self,
        bands: dict[str, Any] | None = None,
        *,
        backbone: dict[str, Any],
        decode_head: dict[str, Any],
        neck: dict[str, Any] | None = None,
        tuned: bool = True,
        compile: bool | str = "auto",
        **options: Any,
    ) -> None:
        self.bands, stock = resolve_input_settings(bands, options.get("data_preprocessor"))
        if stock is not None:
            options["test_cfg"] = translate_test_config(options.get("test_cfg"))
        if not 2 <= (class_count := decode_head.get("num_classes", 0)) <= MAX_CLASSES:
            raise ConfigError(
                "decode_head.num_classes", f"is {class_count}. Use 2 to {MAX_CLASSES}."
            )
        neck_takes_height = "with_height" in list_part_parameters(neck)
        self.fuses_height = neck_takes_height and self.bands.height is not None
        is_optical = neck_takes_height and not backbone.get("sees_height")
        self.backbone_bands = self.bands.optical if is_optical else self.bands.channels
        backbone = select_weights(backbone, options.pop("pretrained", None))
        backbone = configure_backbone(backbone, self.bands, self.backbone_bands)
        options["data_preprocessor"] = ScenePreprocessor(self.bands, stock)
        self._neck_config = neck
        super().__init__(backbone, decode_head, **options)
        resize_hard_coded_stem(self.backbone, self.backbone_bands)
        self.tuned, self.compile_choice = tuned, tuned and compile
        # Saved with the weights, so that every tool tests on the windows that it was trained on.
        self.register_buffer("window_size", torch.tensor((stock and stock.size) or (256, 256)))
        self._stored_crop_size: tuple[int, ...] | None = None
        self.data_preprocessor.register_forward_hook(self._store_stock_crop_size)
        self.predictor: WindowPredictor | None = None
        if tuned:
            tune_convolutions(self)

    @property
    def test_cfg(self) -> WindowSettings:
        return self._window_settings

    @test_cfg.setter
    def test_cfg(self, settings: WindowSettings | Mapping[str, Any] | None) -> None:
        if not isinstance(settings, WindowSettings):
            values = {key: value for key, value in (settings or {}).items() if value is not None}
            settings = build_from_config(WindowSettings, values, "test_cfg")
        self._window_settings = settings

    def _store_stock_crop_size(self, preprocessor: ScenePreprocessor, *unused: Any) -> None:
        """A stock data set declares no window, so ``window_size`` follows its training batches."""
        if preprocessor.stock_crop_size != self._stored_crop_size:
            self._stored_crop_size = preprocessor.stock_crop_size
            self.window_size.copy_(torch.tensor(self._stored_crop_size))

    @override
    def _init_decode_head(self, decode_head: dict[str, Any]) -> None:
        """Build the neck too, from the backbone's ``feature_channels``."""
        widths = getattr(self.backbone, "feature_channels", None)
        if self._neck_config is not None:
            self.neck = MODELS.build(configure_part(self._neck_config, self.bands, widths))
            widths = getattr(self.neck, "feature_channels", None)
        super()._init_decode_head(configure_part(decode_head, self.bands, widths))

    @override
    def _init_auxiliary_head(self, auxiliary_head: Any) -> None:
        is_list = isinstance(auxiliary_head, list)
        heads = filter(None, auxiliary_head if is_list else [auxiliary_head])
        configs = [{**head, "num_classes": self.num_classes} for head in heads]
        super()._init_auxiliary_head(configs if is_list else next(iter(configs), None))

    def init_weights(self) -> None:
        with guard_weight_loading(self.backbone, self.backbone_bands, self.bands.optical):
            super().init_weights()

    @property
    def device(self) -> torch.device:
        return self.window_size.device

    def normalise(self, inputs: Tensor) -> Tensor:
        inputs = self.data_preprocessor.normalise(inputs)
        return inputs.contiguous(memory_format=torch.channels_last) if self.tuned else inputs

    def encode(self, normalised: Tensor) -> Sequence[Tensor]:
        features = self.backbone(normalised[:, : self.backbone_bands])
        if self.fuses_height:
            return self.neck(features, normalised[:, -1:])
        return self.neck(features) if self.with_neck else features

    def extract_feat(self, inputs: Tensor) -> Sequence[Tensor]:
        return self.encode(self.normalise(inputs))

    def draw_noise(self, seed: int = 0) -> Tensor | None:
        """Return the ``noise`` argument of :meth:`compute_window_logits`."""
        return None

    def compute_window_logits(self, inputs: Tensor, noise: Tensor | None) -> Tensor:
        """Float32 logits (B, C, H, W) for whole windows: the graph to compile or export."""
        height, width = inputs.shape[2:]
        return self._compute_logits(self.data_preprocessor.pad(inputs), noise)[..., :height, :width]

    def _compute_logits(self, inputs: Tensor, noise: Tensor | None) -> Tensor:
        outputs = self.decode_head(self.extract_feat(inputs))
        # DANet's and EncNet's heads return the logits followed by auxiliary outputs.
        logits = (outputs[0] if isinstance(outputs, tuple) else outputs).float()
        return F.interpolate(
            logits, inputs.shape[2:], mode="bilinear", align_corners=self.align_corners
        )

    def get_size_multiple(self) -> int | None:
        """One exported graph serves all windows whose sides are multiples of this, if any."""
        return None

    def list_repeated_parts(self) -> list[nn.Module]:
        """The parts to compile one by one, where a whole pass is too long to unroll."""
        return []

    def predict(
        self, inputs: Sequence[Tensor], data_samples: list[SegDataSample] | None = None
    ) -> list[SegDataSample]:
        predictor = self.predictor or WindowPredictor(self)
        samples = list(data_samples or (SegDataSample() for _ in inputs))

        def get_settings(index: int) -> tuple[Magnification | None, bool]:
            sample = samples[index]
            return sample.get("magnification"), self._omits_logits(inputs[index], sample)

        for (magnification, omits_logits), group in groupby(range(len(inputs)), get_settings):
            indices = list(group)
            if omits_logits:
                for index in indices:
                    classes = predict_scene_classes(predictor, inputs[index], magnification)
                    samples[index].pred_sem_seg = PixelData(data=classes)
                continue
            results = predict_scenes(predictor, [inputs[index] for index in indices], magnification)
            for index, probabilities in zip(indices, results, strict=True):
                logits = probabilities.clamp_(min=1e-12).log_()
                # A batch that stays channels-last, where mmseg's argmax is eight times as fast.
                batch = logits.movedim(0, -1)[None].movedim(-1, 1)
                (samples[index],) = self.postprocess_result(
                    batch, data_samples and [samples[index]]
                )
        return samples

    def _omits_logits(self, scene: Tensor, sample: SegDataSample) -> bool:
        """Whether a runner's evaluation, which scores classes, gets no ``seg_logits`` for a scene.

        They take gigabytes with many classes. Test-time augmentation sets ``flip`` and needs them.
        """
        max_pixels = self.predictor and self.predictor.pixel_limit
        return bool(
            max_pixels
            and scene[0].numel() > max_pixels
            and self.test_cfg.mode == "slide"
            and "nodata" in sample  # Only PackScene sets it. A stock pipeline may pad or resize.
            and "flip" not in sample
            and scene.shape[1:] == sample.get("ori_shape")
        )

    def encode_decode(self, inputs: Tensor, batch_img_metas: list[dict] | None = None) -> Tensor:
        return self.compute_window_logits(inputs, self.draw_noise())

    @override
    def _forward(self, inputs: Tensor, data_samples: Any = None) -> Tensor:
        return self.encode_decode(inputs.to(self.device))

    def count_updates(self) -> int:
        """Return the number of optimiser updates that one batch makes."""
        return 1

    def iterate_losses(
        self, module: nn.Module, data: dict[str, Any]
    ) -> Iterator[dict[str, Tensor]]:
        """Yield the losses of each update, computed by ``module``: this model or its wrapper."""
        yield module(**data, mode="loss")
