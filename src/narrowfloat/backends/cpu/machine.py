"""Chooses the instruction set and the number of threads that the kernels use."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache

from narrowfloat.backends.cpu import _native
from narrowfloat.errors import InvalidValueError
from narrowfloat.torch_internals import extension_path

_TARGET_VARIABLE = "NARROWFLOAT_CPU_TARGET"
_THREADS_VARIABLE = "NARROWFLOAT_THREADS"


def targets() -> tuple[str, ...]:
    """Returns the instruction sets that this machine can run, best last."""
    return _native.TARGETS


@contextmanager
def use_target(name: str) -> Iterator[None]:
    """Makes every thread's calls use one of `targets()`, by temporarily setting NARROWFLOAT_CPU_TARGET."""
    previous = os.environ.get(_TARGET_VARIABLE)
    os.environ[_TARGET_VARIABLE] = _parse_target("use_target", name)
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(_TARGET_VARIABLE, None)
        else:
            os.environ[_TARGET_VARIABLE] = previous


def describe() -> str:
    target, n_threads = _parse(*_native.settings()[:2])
    n_threads = n_threads or _native.available_threads()
    return f"{target}, {n_threads} thread{'s' * (n_threads > 1)} (targets: {', '.join(targets())})"


def current() -> _native.Machine:
    return _machine(_native.settings())


def current_target() -> str:
    return _parse(*_native.settings()[:2])[0]


@cache
def torch_team() -> int:
    """Returns the address of `GOMP_parallel` in the OpenMP library that torch runs on, or 0 if it has none."""
    torch = sys.modules["torch"]
    function = getattr(ctypes.CDLL(extension_path()), "GOMP_parallel", None)
    has_team = function is not None and torch.backends.openmp.is_available()
    return (has_team and ctypes.cast(function, ctypes.c_void_p).value) or 0  # type: ignore[arg-type]


@lru_cache(maxsize=64)
def _machine(settings: tuple[str | None, ...]) -> _native.Machine:
    return _native.Machine(*_parse(*settings[:2]))


def _parse(target: str | None, threads: str | None) -> tuple[str, int]:
    """Returns the target and the thread count. Zero threads means as many as the affinity mask allows at each call."""
    if threads and not (threads.strip().isdecimal() and 1 <= int(threads) <= _native.MAX_THREADS):
        raise InvalidValueError(
            f"{_THREADS_VARIABLE} is {threads!r}",
            f"set it to a whole number from 1 to {_native.MAX_THREADS}, or unset it",
        )
    return _parse_target(_TARGET_VARIABLE, target) if target else targets()[-1], int(threads or 0)


def _parse_target(origin: str, name: str) -> str:
    if name not in targets():
        raise InvalidValueError(f"{origin}: this machine has no target {name!r}", f"choose from {', '.join(targets())}")
    return name
