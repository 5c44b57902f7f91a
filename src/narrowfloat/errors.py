"""The exceptions, each of which also derives from the built-in that a caller would expect, and message helpers."""

import importlib
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from functools import cache
from typing import Any

# We use these packages' private APIs, so an older release would fail obscurely. pyproject.toml has the same minimums.
_MINIMUM_VERSIONS = {"diffusers": "0.44", "transformers": "5.17", "triton": "3.6"}


class Error(Exception):
    """The base of every exception that narrowfloat raises on purpose. Its arguments are `problem` and `remedy`."""

    @property
    def problem(self) -> str:
        """A description of what is wrong."""
        return str(self.args[0]) if self.args else ""

    @property
    def remedy(self) -> str:
        """What the user can do about it, or an empty string."""
        return str(self.args[1]) if len(self.args) > 1 else ""

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}" if self.remedy else self.problem


class InvalidValueError(Error, ValueError):
    """An argument has the right type, but a value that cannot be used."""


class InvalidTypeError(Error, TypeError):
    """An argument has the wrong type, or an array has the wrong dtype."""


class InvalidIndexError(Error, IndexError, ValueError):
    """An index is out of range, or asks for a view that would not have the right values."""


class UnavailableError(Error, RuntimeError):
    """A package, back end or device that the call needs is missing."""


class MissingPackageError(UnavailableError, ImportError):
    """An optional package is missing, broken or too old. It is an `ImportError`, as for any optional import."""


class ExchangeError(Error, BufferError):
    """A DLPack exchange failed: the capsule is malformed or unsupported, or `copy=False` would need a copy."""


class CheckpointError(Error, ValueError):
    """A checkpoint cannot be read, or cannot be written as asked."""


def _as_keyword(name: str, value: object) -> str:
    return f"{name}={value!r}"


OPTION_SPELLING: ContextVar[Callable[[str, object], str]] = ContextVar("option_spelling", default=_as_keyword)
"""The function that `option` calls. The command line replaces it with one that spells its own flags."""


def option(name: str, value: object = True) -> str:
    """Spells a keyword argument and its value for a message, as the user would pass it: `dialect='gguf'`."""
    return OPTION_SPELLING.get()(name, value)


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, to quote in a message of ours."""
    return str(error).strip().partition("\n")[0]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns the remedy for a misspelt name: the closest choice, or else the list of all choices."""
    import difflib

    names = list(choices)
    by_lower_case = {name.lower(): name for name in names}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"did you mean {by_lower_case[close[0]]!r}?" if close else f"choose from {', '.join(names)}"


def check_choice(operation: str, what: str, value: object, choices: Collection[str]) -> str:
    """Returns the choice that matches `value`, ignoring case and - versus _. Raises an error if none does."""
    if isinstance(value, str) and value not in choices:
        spelling = value.lower().replace("-", "_")
        value = next((choice for choice in choices if choice.lower().replace("-", "_") == spelling), value)
    return check_exact_choice(operation, what, value, choices)


def check_exact_choice(operation: str, what: str, value: object, choices: Collection[str]) -> str:
    """Like `check_choice`, but requires the exact spelling. Use it for a name that is stored or compared as given."""
    if isinstance(value, str) and value in choices:
        return value
    raise InvalidValueError(f"{operation}: unknown {what} {value!r}", suggest(str(value), choices))


def install_command(extra: str) -> str:
    """Returns the pip command for an extra. pip keeps the installed narrowfloat and adds the extra's packages."""
    return f"`pip install 'narrowfloat[{extra}]'`"


def require(module: str, purpose: str, extra: str | None = None) -> Any:
    """Imports an optional module. If that fails, the error says to install `extra`, or by default the package."""
    package = module.partition(".")[0]
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            command = install_command(extra) if extra else f"`pip install {package}`"
            raise MissingPackageError(f"{purpose} needs {package}", f"install it with {command}") from error
        problem = f"{purpose} needs {package}, which is installed but does not load ({error})"
        raise MissingPackageError(problem, "repair that install") from error
    if (minimum := _MINIMUM_VERSIONS.get(module)) and _release(imported.__version__) < _release(minimum):
        command = install_command(extra) if extra else f"`pip install --upgrade {package}`"
        problem = f"{purpose} needs {package} {minimum} or later, not {imported.__version__}"
        raise MissingPackageError(problem, f"upgrade it with {command}")
    return imported


@cache
def _release(version: str) -> tuple[int, ...]:
    """Returns the release numbers alone, so that a development build counts as the release that it precedes."""
    from packaging.version import Version

    return Version(version).release
