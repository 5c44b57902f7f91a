"""The parameters of the CUDA GEMMs. The structs in the CUDA sources are declared from these lists."""

from typing import Annotated, NamedTuple

from narrowfloat.backends.gpu.runtime.arguments import Int64, TensorMap


class Arguments(NamedTuple):
    """What every kernel takes. Strides count items, and a `*_type` is a `Type` of common.cuh."""

    x: Annotated[int, "const uint4*"]
    packed_x: Annotated[int, "uint4*"]  # scratch memory for x in the order that the wgmma kernel reads it
    bias: Annotated[int, "const void*"]  # may be null
    out: Annotated[int, "void*"]
    codes: Annotated[int, "const u8*"]
    scales: Annotated[int, "const u8*"]
    tensor_scale: Annotated[int, "const float*"]  # may be null
    offsets: Annotated[int, "const void*"]  # null unless the GEMM is grouped
    M: Int64
    bias_type: Int64
    bias_stride: Int64
    offsets_type: Int64
    out_type: Int64
    tensor_scale_stride: Int64
    N: Int64
    K: Int64
    groups: Int64
    scale_group_stride: Int64
    scale_row_stride: Int64
    scale_row_shift: Int64
    scale_k_shift: Int64


class TensorMaps(NamedTuple):
    """The descriptors that the TMA kernel takes after `Arguments`."""

    codes: TensorMap
    scales: TensorMap
    x: TensorMap
