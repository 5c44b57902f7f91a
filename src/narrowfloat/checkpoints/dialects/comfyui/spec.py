"""The names and tables that the reader and the encoder share."""

from dataclasses import replace
from typing import Any

from narrowfloat.formats import dtypes, schemes

METADATA_KEY = "_quantization_metadata"
CONFIG_KEY = "diffusers_config"  # ours, so that a file that is moved out of its folder still describes its model
SCHEMES = {
    "float8_e4m3fn": schemes.fp8_tensor,
    "float8_e5m2": replace(schemes.fp8_tensor, element=dtypes.float8_e5m2),
    "mxfp8": schemes.mxfp8,
    "nvfp4": schemes.nvfp4,
}
WEIGHT_ONLY = "full_precision_matrix_mult"

Settings = dict[str, Any]
