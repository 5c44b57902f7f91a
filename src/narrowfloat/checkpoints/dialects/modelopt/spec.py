"""The names and tables that the reader and the encoder share."""

from dataclasses import replace
from typing import NamedTuple

from narrowfloat.formats.schemes import Scheme, fp8_block, fp8_row, fp8_tensor, mxfp4, mxfp8, nvfp4

DOCUMENT = "hf_quant_config.json"


class Algorithm(NamedTuple):
    weights: Scheme
    activations: Scheme | None = None

    @property
    def is_static(self) -> bool:
        """Whether the activations need an `input_scale`."""
        return self.activations in (fp8_tensor, nvfp4)


ALGORITHMS = {
    "FP8": Algorithm(fp8_tensor, fp8_tensor),
    "W8A16_FP8": Algorithm(fp8_tensor),
    "FP8_PER_CHANNEL_PER_TOKEN": Algorithm(fp8_row, fp8_row),
    "FP8_PB_WO": Algorithm(fp8_block),
    "MXFP8": Algorithm(mxfp8, mxfp8),
    "W4A16_NVFP4": Algorithm(nvfp4),
    "NVFP4": Algorithm(nvfp4, nvfp4),
    "W4A8_NVFP4_FP8": Algorithm(replace(nvfp4, block=(1, 32)), fp8_tensor),
    "W4A16_MXFP4": Algorithm(mxfp4),
    "MXFP4": Algorithm(mxfp4, mxfp4),
    "W4A8_MXFP4_FP8": Algorithm(mxfp4, fp8_tensor),
}
STACK_ALGORITHMS = ("FP8", "W8A16_FP8", "NVFP4", "W4A16_NVFP4")
MIXED = "MIXED_PRECISION"
CACHES = {"FP8": fp8_tensor, "NVFP4": nvfp4}
CACHE_SCALES = {".k_proj.k_scale": ".k_scale", ".v_proj.v_scale": ".v_scale"}
