"""The files that ``score`` writes in its output directory."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_diff.errors import FileError
from mmseg_diff.files import Manifest, check_outputs, write_file_atomically
from mmseg_diff.geo.writers.pictures import save_picture
from mmseg_diff.scoring.counting import Thumbnails
from mmseg_diff.scoring.figures import draw_confusion, draw_errors
from mmseg_diff.scoring.matching import ClassMatch

_FILE_NAMES = ("metrics.json", "confusion.csv", "confusion.png", "errors.png")
_AREAS_NAME = "areas.csv"


class ScoreOutputs:
    """Checks on construction that writing to ``directory`` replaces no input or foreign file."""

    def __init__(
        self, directory: Path, inputs: Iterable[Path], has_areas: bool, overwrite: bool
    ) -> None:
        if directory.exists() and not directory.is_dir():
            raise FileError(directory, "is not a directory. Choose another output path.")
        self._directory, self._manifest = directory, Manifest(directory, ".score")
        self._paths = [directory / name for name in (*_FILE_NAMES, *[_AREAS_NAME] * has_areas)]
        check_outputs(self._paths, inputs, overwrite, self._manifest.is_own_file)

    def write(
        self, report: dict[str, Any], match: ClassMatch, thumbnails: Mapping[str, Thumbnails]
    ) -> None:
        directory, areas_path = self._directory, self._directory / _AREAS_NAME
        if areas_path.is_file() and self._manifest.is_own_file(areas_path):
            areas_path.unlink()  # It would describe an earlier map.
        try:
            with write_file_atomically(directory / "metrics.json") as temporary_path:
                temporary_path.write_text(json.dumps(report, ensure_ascii=False), "utf-8")
            rows = zip(match.classes, report["confusion"], strict=True)
            _write_table(
                directory / "confusion.csv",
                [["reference \\ map", *match.classes], *([name, *row] for name, row in rows)],
            )
            if estimates := report.get("estimates"):
                _write_table(areas_path, _list_area_rows(estimates))
            confusion_picture = draw_confusion(np.array(report["confusion"]), match.classes)
            save_picture(confusion_picture, directory / "confusion.png")
            error_picture = draw_errors(thumbnails, match, _format_title(report, len(thumbnails)))
            save_picture(error_picture, directory / "errors.png")
        finally:
            self._manifest.record_files(self._paths)


def _format_title(report: dict[str, Any], shown_count: int) -> str:
    title = f"Errors against {report['dataset']}: overall accuracy "
    if estimates := report.get("estimates"):
        title += f"{estimates['OA']:.1f} ± {estimates['OA_ci']:.1f}%, weighted by area"
    else:
        title += f"{report['OA']:.1f}%"
    if (scene_count := len(report["scenes"])) > shown_count:
        title += f" (the {shown_count} of {scene_count:,} scenes with most errors)"
    return title


def _list_area_rows(estimates: dict[str, Any]) -> list[list[Any]]:
    per_class = estimates["per_class"]
    header = [
        f"{key}_{estimates['area_unit']}" if "area" in key else key
        for key in next(iter(per_class.values()))
    ]
    return [["class", *header], *([name, *row.values()] for name, row in per_class.items())]


def _write_table(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """The byte order mark makes Excel read UTF-8."""
    with (
        write_file_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        csv.writer(file).writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: Any) -> Any:
    """A spreadsheet would evaluate text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell
