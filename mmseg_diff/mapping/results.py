"""The result of a job, which is a value even if the job failed."""

import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmseg_diff.errors import FileError, InputError
from mmseg_diff.geo.raster.urls import redact_credentials
from mmseg_diff.mapping.plan import Job


@dataclass
class JobResult:
    """The result of a job. ``areas`` holds the pixel count and the square metres of each class."""

    job: Job
    written: list[Path] = field(default_factory=list)
    error: InputError | None = None
    areas: Any = None
    height_gap_fraction: float = 0.0
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Results are sent between processes, and a region refers to every tile of its mosaic.
        self.job = Job(self.job.scene, self.job.outputs)


def build_failure(job: Job, error: Exception) -> JobResult:
    """Call this while ``error`` is being handled."""
    if isinstance(error, InputError):
        if not hasattr(error, "__notes__"):  # Pickling drops __traceback__.
            error.add_note(redact_credentials(traceback.format_exc()))
        return JobResult(job, error=error)
    cause = redact_credentials(str(error) if isinstance(error, OSError) else traceback.format_exc())
    return JobResult(job, error=FileError(job.scene.image, f"was not mapped: {cause}"))
