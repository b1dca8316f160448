"""The specification of a model's input."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from mmseg_diff.config_values import build_from_config
from mmseg_diff.geo.bands import Bands
from mmseg_diff.geo.legend import Legend


@dataclass(frozen=True)
class InputSpec:
    """How pixels and labels are read for a model.

    ``init`` writes it to a config as ``bands`` and ``legend``, and a checkpoint's record stores it.
    A new field of :class:`Bands` or :class:`Legend` reaches every reader with no other change.

    Attributes:
        legend: None where no label is read.
    """

    bands: Bands
    legend: Legend | None = None

    @classmethod
    def from_dict(cls, bands: Mapping[str, Any], legend: Mapping[str, Any] | None = None) -> Self:
        return cls(
            build_from_config(Bands, bands, "bands"),
            build_from_config(Legend, legend, "legend") if legend else None,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments of :meth:`from_dict`, as plain data."""
        return asdict(self)
