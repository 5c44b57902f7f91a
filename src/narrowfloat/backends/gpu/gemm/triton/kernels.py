"""The Triton GEMM kernel. It takes any two operands, and decodes them in registers one tile at a time.

The weights are the left operand of the dot, because Hopper takes only that one from registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowfloat.backends.gpu.quantize.blocking import block_offset
from narrowfloat.backends.gpu.runtime.memory import Position, address
from narrowfloat.triton.compile_time import INTERPRETING, architecture, compile_time, is_nvidia_at_least
from narrowfloat.triton.elements import values_of
from narrowfloat.triton.scales import from_stored, multiplier
from narrowfloat.triton.tensors import bits_of, convert, interleave, transposed_if, widen


class OperandBuffers(NamedTuple):
    """The buffers of one operand. An unquantized operand has only the first two fields."""

    elements: tl.tensor
    row_length: tl.tensor  # in items of `elements`
    scales: tl.tensor = None
    scale_columns: tl.tensor = None  # the number of blocks along K
    tensor_scale: tl.tensor = None
    tensor_scale_stride: tl.tensor = None
    marks: tl.tensor = None  # one for each row; if given, tiles with no marked row of either operand are skipped


class Window(NamedTuple):
    """The rows [first, stop) of a matrix [rows, k]. A tile starts at `first`."""

    batch: tl.tensor
    first: tl.tensor
    stop: tl.tensor
    rows: tl.tensor
    k: tl.tensor


@triton.jit(do_not_specialize=["m", "groups", "steps"])
def gemm_kernel(
    x: OperandBuffers,
    w: OperandBuffers,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    config: tl.constexpr,
) -> None:
    """The grid is (tiles of x, tiles of w, split-K). Each split runs `steps` K tiles into its own slice of `out`."""
    group, first, stop, live = 0, tl.program_id(0) * config.x.tile_rows, m, True
    if offsets is not None:
        group, first, stop = _find_rows(offsets, groups, m, config)
        if first >= stop:
            return
        live = (group >= 0) & (group < groups)
        group = tl.where(live, group, 0)
    x_at = Window(tl.zeros([], tl.int64), first, stop, m, k)
    w_at = Window(tl.cast(group, tl.int64), tl.program_id(1) * config.w.tile_rows, n, n, k)
    if x.marks is not None:  # noqa: SIM102  (only this condition is known at compile time)
        if _count_marks(x, x_at, config.x) + _count_marks(w, w_at, config.w) == 0:
            return

    start = tl.program_id(2) * steps * config.tile_k
    end = tl.where(live, tl.minimum(start + steps * config.tile_k, k), start)
    sums = tl.zeros((config.w.tile_rows, config.x.tile_rows), tl.float32)
    if INTERPRETING:  # the interpreter cannot take a tensor for the bound of a range
        while start < end:
            sums = _step(sums, x, w, x_at, w_at, start, config)
            start += config.tile_k
    else:
        for at in tl.range(start, end, config.tile_k, num_stages=config.stages):
            sums = _step(sums, x, w, x_at, w_at, tl.multiple_of(at, config.tile_k), config)

    sums = _apply_final_scales(_apply_final_scales(sums, w, w_at, config.w, False), x, x_at, config.x, True)
    rows = (w_at.first + tl.arange(0, config.w.tile_rows))[:, None]
    tokens = (first + tl.arange(0, config.x.tile_rows))[None, :]
    if bias is not None:
        sums += widen(tl.load(bias + group * bias_stride + rows, mask=(rows < n) & (tl.program_id(2) == 0), other=0.0))
    if offsets is not None:
        sums = tl.where(live, sums, 0.0)
    pointer = out + (tl.program_id(2).to(tl.int64) * m + tokens) * n + rows
    tl.store(pointer, convert(sums, out.dtype.element_ty), mask=(rows < n) & (tokens < stop))


@triton.jit
def _find_rows(offsets: tl.tensor, groups: tl.tensor, m: tl.tensor, config: tl.constexpr) -> tl.tuple:
    """Returns this program's group and rows. Rows before and after all groups count as groups -1 and `groups`."""
    g = tl.arange(0, config.group_slots) - 1
    starts = tl.load(offsets + g, mask=(g >= 0) & (g <= groups), other=0)
    stops = tl.where(g == groups, m, tl.load(offsets + g + 1, mask=g < groups, other=0))
    starts, stops = tl.minimum(tl.maximum(starts, 0), m).to(tl.int32), tl.minimum(tl.maximum(stops, 0), m).to(tl.int32)
    counts = tl.cdiv(tl.maximum(stops - starts, 0), config.x.tile_rows)
    tile_in_group = tl.program_id(0) - (tl.cumsum(counts, 0) - counts)
    is_this_group = (tile_in_group >= 0) & (tile_in_group < counts)
    first = starts + tile_in_group * config.x.tile_rows
    return (
        tl.sum(tl.where(is_this_group, g, 0)),
        tl.sum(tl.where(is_this_group, first, 0)),
        tl.sum(tl.where(is_this_group, stops, 0)),
    )


@triton.jit
def _count_marks(buffers: OperandBuffers, at: Window, operand: tl.constexpr) -> tl.tensor:
    rows = at.first + tl.arange(0, operand.tile_rows)
    return tl.sum(tl.load(buffers.marks + rows, mask=rows < at.stop, other=0).to(tl.int32))


@triton.jit
def _step(
    sums: tl.tensor,
    x: OperandBuffers,
    w: OperandBuffers,
    x_at: Window,
    w_at: Window,
    k: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    if config.method == "block-scaled":
        a, b = _load_tile(w, w_at, k, config.w), tl.trans(_load_tile(x, x_at, k, config.x))
        a_scales, b_scales = _load_scales(w, w_at, k, config.w, 0), _load_scales(x, x_at, k, config.x, 0)
        if config.w.scheme.scale.signed:
            a_scales, b_scales = a_scales.to(tl.float8e4nv, bitcast=True), b_scales.to(tl.float8e4nv, bitcast=True)
        sums = tl.dot_scaled(a, a_scales, config.w.short_name, b, b_scales, config.x.short_name, sums)
    else:
        a, b = _load_values(w, w_at, k, config.w), tl.trans(_load_values(x, x_at, k, config.x))
        if config.w.scaling == "step" or config.x.scaling == "step":
            part = tl.dot(a, b, input_precision=config.precision)
            if config.w.scaling == "step":
                part *= _multipliers(w, w_at, k, config.w, 0)
            if config.x.scaling == "step":
                part *= tl.trans(_multipliers(x, x_at, k, config.x, 0))
            sums += part
        else:
            sums = tl.dot(a, b, sums, input_precision=config.precision, max_num_imprecise_acc=config.promote_every)
    return sums


@triton.jit
def _apply_final_scales(
    sums: tl.tensor, buffers: OperandBuffers, at: Window, operand: tl.constexpr, transpose: tl.constexpr
) -> tl.tensor:
    if operand.scaling == "end":
        sums *= transposed_if(_multipliers(buffers, at, 0, operand, 0), transpose)
    if buffers.tensor_scale is not None:
        sums *= tl.load(buffers.tensor_scale + at.batch * buffers.tensor_scale_stride)
    return sums


@triton.jit
def _load_tile(buffers: OperandBuffers, at: Window, k: tl.tensor, operand: tl.constexpr) -> tl.tensor:
    """Loads a tile as it is stored: values, bytes of `operand.per_item` codes, or single codes if gathered."""
    if operand.transposed:
        r, r_stop, n_rows = k + tl.arange(0, operand.tile_k), at.k, at.k
        c, c_stop = at.first // operand.per_item + tl.arange(0, operand.tile_rows // operand.per_item), at.stop
    else:
        r, r_stop, n_rows = at.first + tl.arange(0, operand.tile_rows), at.stop, at.rows
        c, c_stop = k // operand.per_item + tl.arange(0, operand.tile_k // operand.per_item), at.k
    r, c = r[:, None], c[None, :]
    mask = r < r_stop
    if operand.transposed or not operand.whole_steps:
        mask = mask & (c < (buffers.row_length if operand.per_item > 1 else c_stop))
    if operand.gathered:
        bit = c.to(tl.int64) * operand.bits
        pair = tl.zeros(mask.shape, tl.int32)
        for i in tl.static_range(2):
            offset = address(at.batch, r, (bit >> 3) + i, n_rows, buffers.row_length, operand.tiling)
            byte = tl.load(buffers.elements + offset, mask=mask & ((bit & 7) + operand.bits > 8 * i), other=0)
            pair = pair | (byte.to(tl.int32) << (8 * i))
        tile = pair >> (bit & 7).to(tl.int32)
    else:
        tile = tl.load(
            buffers.elements + address(at.batch, r, c, n_rows, buffers.row_length, operand.tiling), mask=mask, other=0.0
        )
    return tile


@triton.jit
def _load_scales(
    buffers: OperandBuffers, at: Window, k: tl.tensor, operand: tl.constexpr, sign: tl.constexpr
) -> tl.tensor:
    """Loads the stored scale of each row of the tile and each piece along K (see quantize/blocking.py)."""
    r = (at.first + tl.arange(0, operand.tile_rows))[:, None]
    i = (k // operand.piece + tl.arange(0, operand.tile_k // operand.piece))[None, :]
    mask = r < at.stop
    if operand.block_k != 0 and not operand.whole_steps:
        mask = mask & (i * operand.piece < at.k)
    p, n_p = r * 0, 1
    if operand.block_rows != 0:
        p, n_p = r // operand.block_rows, tl.cdiv(at.rows, operand.block_rows)
    q = i * 0 if operand.block_k == 0 else i // (operand.block_k // operand.piece)
    batch = at.batch * (0 if operand.spans_batch else 1)
    if operand.blocked_along_k:
        block = Position(batch, p * operand.repeat, q, n_p * operand.repeat, buffers.scale_columns)
    else:
        block = Position(batch, q * operand.repeat, p, buffers.scale_columns * operand.repeat, n_p)
    offset = block_offset(block, sign, operand.scheme.n_scales, operand.scales_transposed, operand.scales_tiling)
    return tl.load(buffers.scales + offset, mask=mask, other=0.0)


@triton.jit
def _multipliers(
    buffers: OperandBuffers, at: Window, k: tl.tensor, operand: tl.constexpr, sign: tl.constexpr
) -> tl.tensor:
    scale: tl.constexpr = operand.scheme.scale
    return multiplier(from_stored(_load_scales(buffers, at, k, operand, sign), scale), None, scale)


@triton.jit
def _load_values(buffers: OperandBuffers, at: Window, k: tl.tensor, operand: tl.constexpr) -> tl.tensor:
    """Loads [tile_rows, tile_k] values in the dot's type, and applies the scales that change within the tile."""
    tile = _load_tile(buffers, at, k, operand)
    if operand.scheme is None:
        values = transposed_if(tile if tile.dtype == operand.dot_type else widen(tile), operand.transposed)
    elif operand.native_type is not None and operand.scaling != "values":
        if operand.dot_type == tl.bfloat16 and is_nvidia_at_least(architecture(), 0):
            values = transposed_if(_fp8_as_bfloat16(tile, operand.short_name), operand.transposed)
        else:
            values = transposed_if(tile.to(operand.native_type, bitcast=True).to(operand.dot_type), operand.transposed)
    elif operand.fp4_pairs and is_nvidia_at_least(architecture(), 80):
        values = _fp4_as_bfloat16(tile, _multipliers(buffers, at, k, operand, 0))
    else:
        codes = tile.to(tl.int32)
        if operand.per_item == 2:
            codes = interleave((codes, codes >> 4))
        values = transposed_if(values_of(codes, operand.scheme.element), operand.transposed)
        if operand.scaling == "values":
            pieces = values.reshape(operand.tile_rows, operand.tile_k // operand.piece, operand.piece)
            factors = _multipliers(buffers, at, k, operand, 0)[:, :, None]
            if operand.scheme.n_scales == 2:
                factors = tl.where(bits_of(pieces) < 0, _multipliers(buffers, at, k, operand, 1)[:, :, None], factors)
            values = (pieces * factors).reshape(values.shape)
        values = values.to(operand.dot_type)
    return values


@compile_time
def _fp8_ptx(short_name: str) -> str:
    return f"""{{ .reg .b32 halves, a, b; .reg .b16 low, high;
        cvt.rn.f16x2.{short_name}x2 halves, $1; mov.b32 {{low, high}}, halves;
        cvt.f32.f16 a, low; cvt.f32.f16 b, high; prmt.b32 $0, a, b, 0x7632; }}"""


@triton.jit
def _fp8_as_bfloat16(data: tl.tensor, short_name: tl.constexpr) -> tl.tensor:
    """Converts through float32. Triton's own conversion uses an instruction that is four times slower."""
    return tl.inline_asm_elementwise(_fp8_ptx(short_name), "=r,h", [data], tl.bfloat16, True, 2)


@triton.jit
def _fp4_as_bfloat16(data: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Decodes both E2M1 codes of each byte at once, and multiplies by float32 factors that bfloat16 holds exactly.

    The second integer multiply copies each nibble to two places, and the mask takes the sign from one and the other
    bits from the other. That gives the value times 2^-126.
    """
    pieces = data.reshape(factors.shape[0], factors.shape[1], data.shape[1] // factors.shape[1]).to(tl.int32)
    pairs = ((pieces * 0x1001) & 0x000F000F) * 0x1040
    low, high = tl.inline_asm_elementwise(
        """{ .reg .b32 pair, factor, zero, bias;
        mov.b32 zero, 0x80008000; mov.b32 bias, 0x7E807E80; and.b32 pair, $2, 0x81C081C0;
        prmt.b32 factor, $3, $3, 0x3232; fma.rn.bf16x2 pair, pair, bias, zero;
        fma.rn.bf16x2 pair, pair, factor, zero; mov.b32 {$0, $1}, pair; }""",
        "=h,=h,r,r",
        [pairs, bits_of(factors)[:, :, None]],
        (tl.bfloat16, tl.bfloat16),
        True,
        1,
    )
    return tl.join(low, high).reshape(data.shape[0], 2 * data.shape[1])


@triton.jit(do_not_specialize=["split_k"])
def split_k_reduce_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    split_k: tl.tensor,
    max_split_k: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Adds the split-K partial sums in a fixed order, so that the result is deterministic."""
    i = tl.program_id(0) * width + tl.arange(0, width)
    total = tl.zeros([width], tl.float32)
    for part in tl.static_range(max_split_k):
        total += tl.load(partials + part * size + i, mask=(i < size) & (part < split_k), other=0.0)
    tl.store(out + i, convert(total, out.dtype.element_ty), mask=i < size)
