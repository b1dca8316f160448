"""Which of a job's outputs are up to date, and which existing files it may replace."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmseg_diff.errors import FileError
from mmseg_diff.files import check_outputs
from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.writers.sidecars import is_disposable_sidecar, list_sidecar_paths
from mmseg_diff.geo.writers.signatures import is_complete, read_signature
from mmseg_diff.mapping.locks import lock_outputs
from mmseg_diff.mapping.outputs import Output
from mmseg_diff.mapping.plan import Job


@contextmanager
def claim_pending_outputs(job: Job, signature: str, legend: Legend) -> Iterator[list[Output]]:
    """Lock and yield the outputs to write. Raise if that would lose a file.

    A finished job takes no lock, so its output directory may be read-only.
    """
    candidates = list_pending_outputs(job, signature)
    with lock_outputs(output.path for output in candidates):
        # Another job may have written the candidates while this one waited for their locks.
        outputs = list_pending_outputs(job, signature) if candidates else []
        for output in outputs:
            check_outputs(
                list_sidecar_paths(output.path),
                inputs=(),
                overwrite=job.overwrite,
                is_own_file=lambda path: is_disposable_sidecar(path, legend),
            )
        yield outputs


def list_pending_outputs(job: Job, signature: str) -> list[Output]:
    pending_outputs = []
    for output in job.outputs:
        if not output.path.exists() or job.may_replace(output.path):
            pending_outputs.append(output)
        else:
            _check_finished(job, output.path, output.get_signature(signature))
    return pending_outputs


def _check_finished(job: Job, path: Path, expected_signature: str) -> None:
    signature = read_signature(path)
    if signature == expected_signature and is_complete(path):
        return
    if job.overwrite:
        raise FileError(
            path,
            "was written by another job after this one started. Choose another output path, or "
            "run again to replace it.",
        )
    if signature is None:
        check_outputs([path], inputs=(), overwrite=False)
    cause = (
        "is truncated or was modified"
        if signature == expected_signature
        else f"was not made from the current files of {job.scene.image} with this model, these "
        "options and this release"
    )
    raise FileError(path, f"exists, and {cause}. Delete it, or pass --overwrite.")
