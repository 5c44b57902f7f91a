"""Chooses and loads a back end. All back ends give the same bytes for casts and quantization."""

import importlib
import os
from functools import cache
from typing import cast

from narrowfloat.backends.interface import Backend
from narrowfloat.errors import UnavailableError, check_choice, require

_MODULES = {"reference": ".reference", "cpu": ".cpu", "gpu": ".gpu.backend"}
_REMEDIES = {
    "reference": "reinstall narrowfloat",
    "cpu": "build it with `pip install .`, or set NARROWFLOAT_BACKEND=reference",
    "gpu": "install releases of torch and Triton that belong together",
}


def choose(on_gpu: bool) -> str:
    """Returns the name of the back end for data on a GPU or on the host. NARROWFLOAT_BACKEND overrides it."""
    name = os.environ.get("NARROWFLOAT_BACKEND")
    if name:
        return check_choice("NARROWFLOAT_BACKEND", "back end", name, _REMEDIES)
    return "gpu" if on_gpu else "cpu"


@cache
def load(name: str) -> Backend:
    if name == "gpu":
        require("torch", "the gpu back end", "gpu")
        require("triton", "the gpu back end", "gpu")
    try:
        return cast(Backend, importlib.import_module(_MODULES[name], __name__))
    except ImportError as error:
        raise UnavailableError(f"the {name} back end cannot be loaded ({error})", _REMEDIES[name]) from error


def backends_available() -> dict[str, str]:
    """Returns one line for each back end: what it would run on here, or why it cannot run."""
    lines = {}
    for name in _REMEDIES:
        try:
            lines[name] = load(name).describe()
        except UnavailableError as error:
            lines[name] = f"unavailable: {error}"
    return lines
