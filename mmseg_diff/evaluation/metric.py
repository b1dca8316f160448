"""The metric that scores each pixel of a scene once."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log
from mmseg.registry import METRICS
from PIL import Image
from prettytable import PrettyTable

from mmseg_diff.errors import FileError
from mmseg_diff.evaluation.scores import build_report, compute_confusion_matrix
from mmseg_diff.files import write_file_atomically
from mmseg_diff.geo.legend import IGNORE
from mmseg_diff.geo.writers.pictures import save_picture


@METRICS.register_module()
class SceneMetric(BaseMetric):
    """mIoU, F1, overall accuracy and kappa, counted in int64.

    mmseg's ``IoUMetric`` counts in float32, which is wrong on scenes of tens of megapixels.

    Args:
        output_dir: Write each prediction there, as a paletted PNG of class indices.
        keep_results: Accepted because mmseg's ``test.py --out`` passes it.

    Attributes:
        report: After scoring, on rank 0, the contents of ``metrics.json``.
    """

    default_prefix = ""

    def __init__(
        self, output_dir: str | None = None, keep_results: bool = False, **options: Any
    ) -> None:
        # mmengine's "gpu" gathers through the process group, on gloo too. Its default, "cpu",
        # needs a current directory that all nodes share.
        collect_device = "cpu" if options.get("collect_dir") else "gpu"
        super().__init__(**{"collect_device": collect_device, **options})
        self.output_dir = Path(output_dir) if output_dir else None
        self.report: dict[str, Any] = {}

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            name = sample.get("name") or Path(sample["img_path"]).stem
            predicted = sample["pred_sem_seg"]["data"][0].cpu().numpy()
            confusion = None
            if "gt_sem_seg" in sample:
                ground_truth = sample["gt_sem_seg"]["data"][0].cpu().numpy()
                confusion = compute_confusion_matrix(
                    ground_truth, predicted, len(self.dataset_meta["classes"])
                )
            elif self.output_dir is None:
                raise FileError(sample["img_path"], "has no label to score. Pass --out for maps.")
            if self.output_dir is not None:
                self._save_prediction(
                    predicted, sample.get("nodata"), self.output_dir / f"{name}.png"
                )
            # One record per scene, so that mmengine can drop the sampler's padding.
            self.results.append((name, confusion))

    def _save_prediction(
        self, predicted: np.ndarray, nodata: np.ndarray | None, path: Path
    ) -> None:
        classes = predicted.astype(np.uint8)
        if nodata is not None:
            classes[nodata] = IGNORE
        palette = np.zeros((256, 3), np.uint8)
        palette[: len(self.dataset_meta["palette"])] = self.dataset_meta["palette"]
        picture = Image.fromarray(classes)
        picture.putpalette(palette.tobytes())
        save_picture(picture, path, "map", transparency=IGNORE)

    def compute_metrics(self, results: list[tuple[str, np.ndarray | None]]) -> dict[str, float]:
        meta = self.dataset_meta
        if meta.get("submission") and self.output_dir:
            _write_submission(self.output_dir, [name for name, _ in results])
        labelled_results = [
            (name, confusion) for name, confusion in results if confusion is not None
        ]
        if not labelled_results:
            return {}
        self.report = build_report(
            labelled_results, meta["classes"], meta.get("excluded", []), meta.get("protocol", {})
        )
        print_log(_format_table(self.report["per_class"], meta), "current")
        return {name: value for name, value in self.report.items() if isinstance(value, float)}


def _format_table(per_class: dict[str, dict[str, float | None]], meta: dict[str, Any]) -> str:
    table = PrettyTable(["class", "IoU", "F1", "precision", "recall"], align="r")
    for name, scores in per_class.items():
        note = " (not in the means)" * (name in meta.get("excluded", ()))
        table.add_row(
            [name + note, *("-" if score is None else f"{score:.2f}" for score in scores.values())]
        )
    protocol = ", ".join(f"{key}: {value}" for key, value in meta.get("protocol", {}).items())
    return f"{protocol}\n{table}"


def _write_submission(directory: Path, names: Sequence[str]) -> None:
    """Zip the maps in RGB, the format of UAVid's evaluation server."""
    with (
        write_file_atomically(directory / "submission.zip") as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        for name in names:
            buffer = io.BytesIO()
            with Image.open(directory / f"{name}.png") as picture:
                del picture.info["transparency"]
                picture.convert("RGB").save(buffer, "PNG")
            archive.writestr(f"{name}.png", buffer.getvalue())
    print_log(f"Wrote {directory / 'submission.zip'}", "current")
