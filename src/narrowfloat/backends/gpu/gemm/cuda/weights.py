"""The weights that the CUDA kernels take, in the terms of weights.cuh."""

from functools import lru_cache
from typing import NamedTuple

from narrowfloat.backends.interface import QuantDesc
from narrowfloat.formats import dtypes, schemes
from narrowfloat.formats.layouts import PLAIN

CHUNK = 128
WHOLE_AXIS = 31  # as a shift


class Weight(NamedTuple):
    bits: int
    scale: dtypes.DType
    n: int  # from here on, the last of a kernel's arguments
    k: int
    groups: int
    scale_group_stride: int
    scale_row_stride: int
    scale_row_shift: int
    scale_k_shift: int

    @property
    def arguments(self) -> tuple[int, ...]:
        return self[2:]

    @property
    def is_mx(self) -> bool:
        return not self.scale.signed

    @property
    def scales_vary(self) -> bool:
        """Whether it has float scales that change along K."""
        return self.bits == 8 and self.scale_k_shift != WHOLE_AXIS

    @property
    def chunk_scale_bytes(self) -> int:
        """In a row. Scales that span K do not count, and nor do those that span several chunks."""
        return (CHUNK >> self.scale_k_shift) * self.scale.bits // 8

    @property
    def scales_shape(self) -> tuple[int, int]:
        """Of one group, in bytes."""
        return (self.n - 1 >> self.scale_row_shift) + 1, self.scale_row_stride * self.scale.bits // 8


@lru_cache(maxsize=1024)
def weight_of(desc: QuantDesc) -> Weight | None:
    scheme, (groups, n, k) = desc.scheme, desc.shape
    (depth, height, width), (_, scale_rows, scale_columns) = desc.block, desc.n_blocks
    if scheme.element == dtypes.float8_e4m3fn and not scheme.scale.is_narrow:
        rows_fit = scale_rows == 1 or height.bit_count() == 1
        fits = rows_fit and (scale_columns == 1 or (width.bit_count() == 1 and width >= CHUNK))
    else:
        like = next((each for each in (schemes.mxfp4, schemes.nvfp4) if each.scale == scheme.scale), None)
        fits = like is not None and scheme.element == like.element and width == like.block[1]
        fits = fits and height.bit_count() == 1 and depth == 1
    if not fits or scheme.signed_scales or desc.layout != PLAIN or not desc.packed or k % 32 or max(n, k) >= 1 << 24:
        return None
    row_shift = WHOLE_AXIS if scale_rows == 1 else height.bit_length() - 1
    k_shift = WHOLE_AXIS if scale_columns == 1 else width.bit_length() - 1
    strides = scale_rows * scale_columns * (depth == 1), scale_columns
    return Weight(scheme.element.bits, scheme.scale, n, k, groups, *strides, row_shift, k_shift)
