"""The names and tables that the reader and the encoder share."""

from narrowfloat.formats.schemes import mxfp4, nvfp4

CONFIG = "narrowfloat.config"
"""The field with the model's config.json, of which llama.cpp's fields say only a part."""
TYPE_NAMES = {mxfp4: "MXFP4", nvfp4: "NVFP4"}
LARGEST_SCALE = {mxfp4: 0xFE, nvfp4: 0x7E}
"""Above these codes ggml has no NaN and no sign, so its numbers are not the standard's."""
