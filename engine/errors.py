"""Mistakes that a user can mend. Each message names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A setting, file or model that cannot be used. The command line prints it with no traceback."""


class TooLongError(InputError):
    """One problem does not fit a model's context. A run records it and goes on."""


class UnsupportedModelError(Exception):
    """A model cannot run on our pages. The message is only the reason, and the loader adds the name and the remedy."""


class CannotPassError(InputError):
    """No verifier could pass the gate with these labels, so none is trained."""


class WorkerError(RuntimeError):
    """A process that we started has died. The command line prints it with no traceback."""


class PrunedError(Exception):
    """The request's branch was pruned before the request ended."""


class UpstreamError(Exception):
    """An outside server has failed us. The message is for the operator, and a gateway's client never sees it."""


class RefusedError(UpstreamError, InputError):
    """The server's answer is one that a retry would not mend."""


class UnavailableError(UpstreamError, WorkerError):
    """The server does not answer, or is busy."""


def require_positive(section: str, **values: float | None) -> None:
    """Refuses settings that are zero, negative or NaN. None stands for "not set"."""
    for name, value in values.items():
        if value is not None and not value > 0:
            raise InputError(f"{section}{'.' if section else ''}{name} must be above 0, not {value}.")


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit in one of our messages."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


class PluginError(InputError):
    """The user's own task, grader or verifier has failed."""

    def __init__(self, culprit: str, cause: str) -> None:
        super().__init__(f"The {culprit} failed: {cause}")
        self.culprit, self.cause = culprit, cause


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Encloses the user's code, which can raise anything."""
    try:
        yield
    except (PluginError, TooLongError, UpstreamError):
        raise
    except Exception as error:
        raise PluginError(culprit, first_line(error)) from error


@contextmanager
def naming_problem(identifier: str) -> Iterator[None]:
    try:
        yield
    except PluginError as error:
        raise InputError(f"The {error.culprit} failed on problem {identifier}: {error.cause}") from error
