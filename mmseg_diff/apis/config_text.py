"""The source text of the values in a config that ``init`` writes."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from mmseg_diff.config_values import format_literal
from mmseg_diff.files import PathLike
from mmseg_diff.geo.bands import Bands


def format_path(path: PathLike) -> str:
    """Return the absolute ``path`` as a string literal on one line."""
    return format_literal(str(Path(path).resolve()), width=10_000)


def format_assignment(prefix: str, value: Any, width: int) -> str:
    """Return ``prefix`` and the literal of ``value``, with continuation lines aligned."""
    return prefix + format_literal(value, width).replace("\n", "\n" + " " * len(prefix))


def format_comment(note: str) -> str:
    """Return ``note`` on one line, without the double braces that mmengine expands."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(note.split()))
    return f"# {re.sub(r'[{](?=[{])', '{ ', text)}"


def format_definition(name: str, value: Any) -> str:
    """Return source text for a dataclass, omitting fields that are None or unused."""
    items = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Bands) and value.height is None:
        del items["ground_window"], items["height_scale"], items["height_optional"]
    lines = [
        format_assignment(f"    {key}=", list(item) if isinstance(item, tuple) else item, 86)
        + ",\n"
        for key, item in items.items()
        if item is not None
    ]
    return f"{name} = dict(\n{''.join(lines)})"
