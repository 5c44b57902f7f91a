"""Descriptions of arrays for the copy engine of sm_90."""

import ctypes
from functools import lru_cache
from typing import NamedTuple

from narrowfloat.backends.gpu.runtime import nvrtc

LINE = 128
Map = tuple[int, ...]  # as 64-bit fields
UNUSED: Map = (0,) * 16


class Box(NamedTuple):
    """What one copy takes of a matrix of bytes."""

    rows: int
    width: int
    in_panels: bool = False  # or else it arrives row by row


@lru_cache(maxsize=8192)
def describe(address: int, rows: int, width: int, box: Box) -> Map:
    """The matrix as [panels][rows][bytes]. Its address and width are multiples of 16; in panels, the width of 128."""
    from cuda.bindings import driver

    line, box_line = (LINE, LINE) if box.in_panels else (width, box.width)
    swizzle = driver.CUtensorMapSwizzle
    encoded = nvrtc.call(
        driver.cuTensorMapEncodeTiled,
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        3,
        address,
        [driver.cuuint64_t(size) for size in (line, rows, width // line)],
        [driver.cuuint64_t(stride) for stride in (width, line)],
        [driver.cuuint32_t(size) for size in (box_line, box.rows, box.width // box_line)],
        [driver.cuuint32_t(1)] * 3,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle.CU_TENSOR_MAP_SWIZZLE_128B if box.in_panels else swizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return tuple((ctypes.c_uint64 * len(UNUSED)).from_address(encoded.getPtr()))
