"""The names and tables that the reader and the encoder share."""

from narrowfloat.formats.schemes import mxfp4, nvfp4

CONFIG = "narrowfloat.config"
"""The field that holds the model's whole config.json, since llama.cpp's fields cover only part of it."""
TYPE_NAMES = {mxfp4: "MXFP4", nvfp4: "NVFP4"}
LARGEST_SCALE = {mxfp4: 0xFE, nvfp4: 0x7E}
"""The largest scale codes that ggml decodes as the standard does. It has no NaN scale and no negative one."""
