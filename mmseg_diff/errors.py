"""Errors that a user can correct. Each message states the remedy, and each error pickles."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path


class InputError(ValueError):
    """The base class, which is also raised for an invalid argument."""

    def __reduce__(self) -> tuple:
        # The default calls __init__ with the message, and subclasses take other parameters.
        return type(self).__new__, (type(self), *self.args), vars(self)


class FileError(InputError):
    """The file or directory at ``path`` is unusable. The message is ``path`` and ``reason``."""

    def __init__(self, path: str | PathLike[str], reason: str) -> None:
        super().__init__(f"{path} {reason}")
        self.path, self.reason = Path(path), reason


class ConfigError(InputError):
    """The config's value at ``key`` is invalid. The message is ``key`` and ``reason``."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key} {reason}")
        self.key, self.reason = key, reason


class InstallationError(InputError):
    """A package is missing, or conflicts with another package or with the hardware."""


class DivergenceError(InputError):
    """The loss or a weight is not finite at ``iteration``."""

    def __init__(self, subject: str, iteration: int) -> None:
        super().__init__(
            f"The {subject} not finite at iteration {iteration}. Lower optim_wrapper.optimizer.lr "
            "and start again. The latest checkpoint is intact."
        )
        self.iteration = iteration


class AggregateError(InputError):
    """Independent ``errors``, listed under ``heading`` unless that is empty."""

    def __init__(self, heading: str, errors: Iterable[Exception | str]) -> None:
        self.errors = list(errors)
        super().__init__("\n- ".join(filter(None, [heading, *map(str, self.errors)])))


class DownloadError(InputError):
    """Pretrained weights could not be fetched."""
