"""The eager `cast`."""

from typing import Any

from narrowfloat.arrays import dispatch
from narrowfloat.arrays.array import Array, narrow_dtype
from narrowfloat.backends.interface import Buffer
from narrowfloat.formats.spellings import DTypeLike
from narrowfloat.ops.eager.arguments import check_rounding, send_rounding, to_float_buffer


def cast(
    x: Any,
    spec: DTypeLike,
    rounding: str = "nearest_even",
    saturate: bool = True,
    seed: Any = None,
    packed: bool = True,
) -> Array:
    dtype, packed = narrow_dtype("cast", spec, packed)
    checked_rounding = check_rounding("cast", rounding, seed, stream=0)
    values, framework = to_float_buffer("cast", x)
    shape = tuple(values.shape)
    columns = shape[-1] if shape else 1

    def encode(adapter: dispatch.BackendAdapter, rows: Buffer) -> Buffer:
        return adapter.backend.encode(rows, dtype, send_rounding(adapter, checked_rounding), bool(saturate), packed)

    flat = not packed or columns * dtype.bits % 8 == 0
    data = dispatch.map_rows(values if shape else values[None], dtype.row_bytes(columns, packed), None, encode, flat)
    return Array(data, dtype, shape, packed, framework=framework)
