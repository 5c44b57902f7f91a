"""The names and tables that the reader and the encoder share."""

from collections.abc import Mapping
from typing import Any

from narrowfloat.formats.schemes import mxfp4, nvfp4

CONFIG = "narrowfloat.config"
"""The field that holds the model's whole config.json, since llama.cpp's fields cover only part of it."""
TYPE_NAMES = {mxfp4: "MXFP4", nvfp4: "NVFP4"}
LARGEST_SCALE = {mxfp4: 0xFE, nvfp4: 0x7E}
"""The largest scale codes that ggml decodes as the standard does. It has no NaN scale and no negative one."""


class Unsupported(Exception):
    """llama.cpp would not run the model as transformers does. The message is a clause that gives the reason."""


def positive(config: Mapping[str, Any], key: str, kind: Any = int | float) -> Any:
    """Returns a setting, which must be a positive number that a field can hold."""
    if not (isinstance(value := config.get(key), kind) and 0 < value < (2**32 if kind is int else 1e38)):
        raise Unsupported(f"its config has no {key}" if value is None else f"its config has {key} = {value!r}")
    return value
