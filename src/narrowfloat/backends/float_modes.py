"""Sets the default floating-point modes for Python and NumPy. csrc/float_environment.h does so for the kernels."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_TINY, _EPS = sys.float_info.min, sys.float_info.epsilon


def in_default_modes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes `function` round to nearest and keep subnormals, whatever the calling thread has chosen."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if _TINY / 2 * 2 == _TINY and 1 + _EPS / 4 == 1 < 1 + _EPS * 0.75:
            return function(*arguments, **keywords)
        (libm, default), saved = _c_library(), ctypes.create_string_buffer(64)  # more than any fenv_t
        libm.fegetenv(saved)
        try:
            libm.fesetenv(default)
            return function(*arguments, **keywords)
        finally:
            libm.fesetenv(saved)

    return call


@cache
def _c_library() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """Returns the C library that Python is linked with, and its FE_DFL_ENV: a symbol on macOS, and -1 on Linux."""
    libm = ctypes.CDLL(None)
    return libm, ctypes.cast(getattr(libm, "_FE_DFL_ENV", -1), ctypes.c_void_p)
