"""A comparison's report: one self-contained page, and its table in three more formats."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from mmseg_diff.comparison.configs import ComparedConfig
from mmseg_diff.comparison.cost import describe_hardware, measure_cost
from mmseg_diff.comparison.scoring import rank_configs
from mmseg_diff.engine import denoising_strip as strips
from mmseg_diff.engine.model_file import load_model
from mmseg_diff.errors import InputError
from mmseg_diff.files import write_file_atomically
from mmseg_diff.geo.survey.sampling import sample_evenly_spaced_items
from mmseg_diff.geo.writers.pictures import Panels
from mmseg_diff.models.segmentors.diffusion import DiffusionSegmentor
from mmseg_diff.report import gallery, plots, results, tables

REPORT_FILE_NAMES = ("results.md", "results.csv", "results.tex", "report.html")


def write_report(
    output_directory: Path,
    compared_configs: Sequence[ComparedConfig],
    failures: Sequence[str] = (),
    subject: str = "",
    extra_rows: Mapping[str, Panels] | None = None,
) -> list[list[str]]:
    """Write ``report.html`` and ``results.{md,csv,tex}``, and return the accuracy table.

    Args:
        extra_rows: Rows of pictures to show after the maps, by title. Each panel is a caption and
            an (H, W, 3) uint8 array.
    """
    dataset, device = compared_configs[0].test_data, "cuda" if torch.cuda.is_available() else "cpu"
    costs, denoising_panels = {}, {}
    for compared_config in compared_configs:
        try:
            model = load_model(compared_config.runs[0] / "model.pth", device).segmentor
            costs[compared_config.name] = measure_cost(model)
        except (InputError, RuntimeError) as error:
            failures = [*failures, f"{compared_config.name} could not be timed: {error}"]
            continue
        if isinstance(model, DiffusionSegmentor) and strips.has_denoising_stages(model):
            test_data = compared_config.test_data
            pixels = strips.read_scene_centre(model, test_data.readers[test_data.scenes[0]])
            denoising_panels[compared_config.name] = strips.draw_denoising_panels(
                model, pixels, dataset.metainfo["palette"]
            )
    ranking, unit_description = rank_configs(compared_configs)
    ranked_configs = [config_scores.config for config_scores in ranking]
    protocol = {
        "Data": subject or dataset.get_protocol()["dataset"],
        "Split": dataset.get_protocol()["split"],
        "Labels": dataset.get_protocol()["labels"],
        "Left out of the means": ", ".join(dataset.EXCLUDED) or "none",
    }

    hardware = describe_hardware()
    sections = ["accuracy", *(["gap"] if len(ranking) > 1 else []), "cost", "classes"]
    section_tables = {name: results.build_table(ranking, costs, [name]) for name in sections}
    environment = Environment(
        loader=PackageLoader("mmseg_diff", "report"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["source"] = _encode_data_url
    page = environment.get_template("report.html").render(
        subject=protocol["Data"],
        meta=dataset.metainfo,
        scene_count=len(dataset.scenes),
        units=unit_description,
        hardware=hardware,
        failures=failures,
        tables=section_tables,
        speed=plots.plot_accuracy_against_speed(ranking, costs),
        curves=plots.plot_learning_curves(ranking),
        confusions={
            config_scores.config.name: plots.plot_confusion(
                config_scores, dataset.metainfo["classes"]
            )
            for config_scores in ranking
        },
        scenes={
            dataset.scenes[index].name: gallery.draw_scene_panels(ranked_configs, index)
            for index in sample_evenly_spaced_items(range(len(dataset.scenes)), 3)
        },
        extra_rows=extra_rows or {},
        strips=denoising_panels,
    )
    table = results.build_table(ranking, costs, sections)
    header, *rows = results.build_table(ranking, costs, sections, separate_stdev=True)
    caption = ". ".join(f"{key}: {value}" for key, value in protocol.items())
    texts = {
        "results.md": tables.format_markdown(table, caption),
        "results.csv": tables.format_csv(
            [[*header, *protocol], *([*row, *protocol.values()] for row in rows)]
        ),
        "results.tex": results.format_paper_tables(ranking, costs, caption, hardware),
        "report.html": page,
    }
    for name, text in texts.items():
        with write_file_atomically(output_directory / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    return section_tables["accuracy"]


def _encode_data_url(picture: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
