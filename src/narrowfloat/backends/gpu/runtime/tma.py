"""Builds TMA descriptors (tensor maps) for sm_90."""

import ctypes
from array import array
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from narrowfloat.backends.gpu.runtime import nvrtc

SWIZZLE_BYTES = 128
Descriptor: TypeAlias = "array[int]"  # a CUtensorMap, as 64-bit words. Cached ones are shared, so do not write to one.
ALIGNMENT_WORDS = 8
UNUSED = array("Q", [0] * 16)


class Box(NamedTuple):
    """The part of a byte matrix that one TMA copy loads."""

    rows: int
    width: int
    swizzled: bool = False  # whether it arrives in swizzled panels of 128 bytes, rather than row by row


@lru_cache(maxsize=8192)
def describe(address: int, rows: int, width: int, box: Box) -> Descriptor:
    """Describes a byte matrix as [panels][rows][bytes].

    Its address and width must be multiples of 16. If the box is swizzled, the width must be a multiple of 128.
    """
    from cuda.bindings import driver

    line, box_line = (SWIZZLE_BYTES, SWIZZLE_BYTES) if box.swizzled else (width, box.width)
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
        swizzle.CU_TENSOR_MAP_SWIZZLE_128B if box.swizzled else swizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return array("Q", ctypes.string_at(encoded.getPtr(), len(UNUSED) * UNUSED.itemsize))
