"""Decides which weights the CUDA kernels accept, and describes them in the terms of common.cuh."""

from functools import lru_cache
from typing import NamedTuple

from narrowfloat.backends.interface import QuantDesc
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.layouts import PLAIN

CHUNK = 128
WHOLE_AXIS = 31  # the shift that maps every index to scale 0


class WeightDesc(NamedTuple):
    """A weight [groups, n, k]. A block is `1 << scale_row_shift` rows by `1 << scale_k_shift` columns."""

    bits: int
    scale: dtypes.DType
    n: int
    k: int
    groups: int
    scale_group_stride: int
    scale_row_stride: int
    scale_row_shift: int
    scale_k_shift: int

    @property
    def is_mx(self) -> bool:
        return not self.scale.signed

    @property
    def float_scales_vary(self) -> bool:
        """Whether it has float scales that change along K."""
        return self.bits == 8 and self.scale_k_shift != WHOLE_AXIS

    @property
    def chunk_scale_bytes(self) -> int:
        """The bytes of scales per row and chunk. It is zero if one scale spans more than a chunk."""
        return (CHUNK >> self.scale_k_shift) * self.scale.bits // 8

    @property
    def scales_shape(self) -> tuple[int, int]:
        """The shape of one group's scales, in bytes."""
        return (self.n - 1 >> self.scale_row_shift) + 1, self.scale_row_stride * self.scale.bits // 8


@lru_cache(maxsize=1024)
def describe_weight(desc: QuantDesc) -> WeightDesc | None:
    """Returns None if no CUDA kernel accepts this scheme, layout or shape."""
    scheme, (groups, n, k) = desc.scheme, desc.shape
    (depth, height, width), (_, scale_rows, scale_columns) = desc.block, desc.n_blocks
    if scheme.element == dtypes.float8_e4m3fn and not scheme.scale.is_narrow:
        rows_fit = scale_rows == 1 or height.bit_count() == 1
        fits = rows_fit and (scale_columns == 1 or (width.bit_count() == 1 and width >= CHUNK))
    else:
        preset = next((each for each in (schemes.mxfp4, schemes.nvfp4) if each.scale == scheme.scale), None)
        fits = preset is not None and scheme.element == preset.element and width == preset.block[1]
        fits = fits and height.bit_count() == 1 and depth == 1
    if not fits or scheme.signed_scales or desc.layout != PLAIN or not desc.packed or k % 32 or max(n, k) >= 1 << 24:
        return None
    row_shift = WHOLE_AXIS if scale_rows == 1 else height.bit_length() - 1
    k_shift = WHOLE_AXIS if scale_columns == 1 else width.bit_length() - 1
    strides = scale_rows * scale_columns * (depth == 1), scale_columns
    return WeightDesc(scheme.element.bits, scheme.scale, n, k, groups, *strides, row_shift, k_shift)
