"""Conversion between the plain data of a config and typed values or source text."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from pprint import pformat
from typing import Any

from mmseg_diff.errors import ConfigError, FileError


def build_from_config[T](value_type: type[T], values: Mapping[str, Any], key: str) -> T:
    """Build a dataclass from the config's dict at ``key``, and refuse unknown or missing keys."""
    try:
        signature(value_type).bind(**values)
    except TypeError as error:
        keys = ", ".join(signature(value_type).parameters)
        raise ConfigError(key, f"is invalid: {error}. Its keys are {keys}.") from error
    return value_type(**values)


def format_literal(value: Any, width: int = 96) -> str:
    """Python source for plain data, which mmengine's expansion of ``{{ }}`` leaves alone."""
    return escape_braces(pformat(value, width=width, compact=True, sort_dicts=False))


def escape_braces(source: str) -> str:
    """Escape ``{{`` in generated source, where it occurs only inside string literals."""
    return source.replace("{{", r"\x7b\x7b")


@contextmanager
def translate_config_errors(path: Path) -> Iterator[None]:
    """Convert the errors of loading the config at ``path`` to a FileError."""
    try:
        yield
    except (SyntaxError, NameError, ImportError, OSError, UnicodeError) as error:
        if isinstance(error, UnicodeError) or "U+FEFF" in str(error) or "null bytes" in str(error):
            reason = (
                "or a config that it inherits is not plain UTF-8. Save it as UTF-8 without BOM."
            )
            raise FileError(path, reason) from error
        raise FileError(
            path, f"does not load ({error.__context__ or error}). Correct it."
        ) from error
