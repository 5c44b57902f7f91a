"""The parameters of the CUDA GEMMs. The structs in the CUDA sources are declared from these lists."""

from typing import Annotated, NamedTuple

from narrowfloat.backends.gpu.runtime.arguments import Int64, TensorMap


class Arguments(NamedTuple):
    """What every kernel takes. Strides count items, and a `*_type` is a `Type` of prelude.cuh."""

    codes: Annotated[int, "const u8*"]
    scales: Annotated[int, "const u8*"]
    tensor_scale: Annotated[int, "const float*"]  # may be null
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
    # Each call fills in the rest.
    M: Int64 = 0
    x: Annotated[int, "const uint4*"] = 0
    packed_x: Annotated[int, "uint4*"] = 0  # scratch memory for x in the order that the wgmma kernel reads it
    bias: Annotated[int, "const void*"] = 0  # may be null
    out: Annotated[int, "void*"] = 0
    offsets: Annotated[int, "const void*"] = 0  # null unless the GEMM is grouped
    repeats: Int64 = 0  # if not 0, `offsets` holds each row's expert, and this many rows in turn share a row of x
    row_weights: Annotated[int, "const void*"] = 0  # may be null. Only with `repeats`
    row_weights_type: Int64 = 0


class TensorMaps(NamedTuple):
    """The descriptors that the TMA kernel takes after `Arguments`."""

    codes: TensorMap
    scales: TensorMap
    x: TensorMap
