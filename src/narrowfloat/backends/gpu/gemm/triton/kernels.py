"""The Triton product: any two operands, decoded in registers, a tile at a time.

The weights are the left operand of the dot, because Hopper takes only that one from registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from narrowfloat.backends.gpu.quantize.blocking import block_offset
from narrowfloat.backends.gpu.runtime.memory import Place, address
from narrowfloat.triton.compile_time import INTERPRETING, architecture, compile_time, nvidia_from
from narrowfloat.triton.elements import values_of
from narrowfloat.triton.scales import from_stored, multiplier
from narrowfloat.triton.tensors import bits_of, convert, transposed_if, weave, widen


class Buffers(NamedTuple):
    """One operand. Ordinary values have only the first two."""

    elements: tl.tensor
    row_length: tl.tensor  # of a stored row, in items of `elements`
    scales: tl.tensor = None
    scale_columns: tl.tensor = None  # the blocks along K
    tensor_scale: tl.tensor = None
    tensor_scale_stride: tl.tensor = None


class Window(NamedTuple):
    """The rows [first, stop) of a matrix [rows, K], of which a tile takes the first few."""

    batch: tl.tensor
    first: tl.tensor
    stop: tl.tensor
    rows: tl.tensor
    depth: tl.tensor


@triton.jit(do_not_specialize=["m", "groups", "steps"])
def product_kernel(
    x: Buffers,
    w: Buffers,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    recipe: tl.constexpr,
) -> None:
    """The grid is (tiles of x, tiles of w, parts of K). Each part takes `steps` steps and has its own `out`."""
    group, first, stop, live = 0, tl.program_id(0) * recipe.x.height, m, True
    if offsets is not None:
        group, first, stop = _find_rows(offsets, groups, m, recipe)
        if first >= stop:
            return
        live = (group >= 0) & (group < groups)
        group = tl.where(live, group, 0)
    x_at = Window(tl.zeros([], tl.int64), first, stop, m, k)
    w_at = Window(tl.cast(group, tl.int64), tl.program_id(1) * recipe.w.height, n, n, k)

    start = tl.program_id(2) * steps * recipe.depth
    end = tl.where(live, tl.minimum(start + steps * recipe.depth, k), start)
    sums = tl.zeros((recipe.w.height, recipe.x.height), tl.float32)
    if INTERPRETING:  # it cannot take a tensor for the bound of a range
        while start < end:
            sums = _step(sums, x, w, x_at, w_at, start, recipe)
            start += recipe.depth
    else:
        for at in tl.range(start, end, recipe.depth, num_stages=recipe.stages):
            sums = _step(sums, x, w, x_at, w_at, tl.multiple_of(at, recipe.depth), recipe)

    sums = _finish(_finish(sums, w, w_at, recipe.w, False), x, x_at, recipe.x, True)
    rows = (w_at.first + tl.arange(0, recipe.w.height))[:, None]
    tokens = (first + tl.arange(0, recipe.x.height))[None, :]
    if bias is not None:
        sums += widen(tl.load(bias + group * bias_stride + rows, mask=(rows < n) & (tl.program_id(2) == 0), other=0.0))
    if offsets is not None:
        sums = tl.where(live, sums, 0.0)
    pointer = out + (tl.program_id(2).to(tl.int64) * m + tokens) * n + rows
    tl.store(pointer, convert(sums, out.dtype.element_ty), mask=(rows < n) & (tokens < stop))


@triton.jit
def _find_rows(offsets: tl.tensor, groups: tl.tensor, m: tl.tensor, recipe: tl.constexpr) -> tl.tuple:
    """This program's group and rows. The rows before the first group and after the last are groups -1 and `groups`."""
    g = tl.arange(0, recipe.group_slots) - 1
    starts = tl.load(offsets + g, mask=(g >= 0) & (g <= groups), other=0)
    stops = tl.where(g == groups, m, tl.load(offsets + g + 1, mask=g < groups, other=0))
    starts, stops = tl.minimum(tl.maximum(starts, 0), m).to(tl.int32), tl.minimum(tl.maximum(stops, 0), m).to(tl.int32)
    counts = tl.cdiv(tl.maximum(stops - starts, 0), recipe.x.height)
    own = tl.program_id(0) - (tl.cumsum(counts, 0) - counts)
    mine = (own >= 0) & (own < counts)
    first = starts + own * recipe.x.height
    return tl.sum(tl.where(mine, g, 0)), tl.sum(tl.where(mine, first, 0)), tl.sum(tl.where(mine, stops, 0))


@triton.jit
def _step(
    sums: tl.tensor, x: Buffers, w: Buffers, x_at: Window, w_at: Window, k: tl.tensor, recipe: tl.constexpr
) -> tl.tensor:
    if recipe.method == "block-scaled":
        a, b = _stored(w, w_at, k, recipe.w), tl.trans(_stored(x, x_at, k, recipe.x))
        a_scales, b_scales = _scales(w, w_at, k, recipe.w, 0), _scales(x, x_at, k, recipe.x, 0)
        if recipe.w.scheme.scale.signed:
            a_scales, b_scales = a_scales.to(tl.float8e4nv, bitcast=True), b_scales.to(tl.float8e4nv, bitcast=True)
        sums = tl.dot_scaled(a, a_scales, recipe.w.short_name, b, b_scales, recipe.x.short_name, sums)
    else:
        a, b = _values(w, w_at, k, recipe.w), tl.trans(_values(x, x_at, k, recipe.x))
        if recipe.w.scaling == "step" or recipe.x.scaling == "step":
            part = tl.dot(a, b, input_precision=recipe.precision)
            if recipe.w.scaling == "step":
                part *= _multipliers(w, w_at, k, recipe.w, 0)
            if recipe.x.scaling == "step":
                part *= tl.trans(_multipliers(x, x_at, k, recipe.x, 0))
            sums += part
        else:
            sums = tl.dot(a, b, sums, input_precision=recipe.precision, max_num_imprecise_acc=recipe.promote_every)
    return sums


@triton.jit
def _finish(sums: tl.tensor, side: Buffers, at: Window, operand: tl.constexpr, turn: tl.constexpr) -> tl.tensor:
    if operand.scaling == "end":
        sums *= transposed_if(_multipliers(side, at, 0, operand, 0), turn)
    if side.tensor_scale is not None:
        sums *= tl.load(side.tensor_scale + at.batch * side.tensor_scale_stride)
    return sums


@triton.jit
def _stored(side: Buffers, at: Window, k: tl.tensor, operand: tl.constexpr) -> tl.tensor:
    """The tile in its stored orientation: values, bytes of `operand.per_item` codes, or if gathered, codes."""
    if operand.transposed:
        r, r_stop, n_rows = k + tl.arange(0, operand.depth), at.depth, at.depth
        c, c_stop = at.first // operand.per_item + tl.arange(0, operand.height // operand.per_item), at.stop
    else:
        r, r_stop, n_rows = at.first + tl.arange(0, operand.height), at.stop, at.rows
        c, c_stop = k // operand.per_item + tl.arange(0, operand.depth // operand.per_item), at.depth
    r, c = r[:, None], c[None, :]
    mask = r < r_stop
    if operand.transposed or not operand.whole_steps:
        mask = mask & (c < (side.row_length if operand.per_item > 1 else c_stop))
    if operand.gathered:
        bit = c.to(tl.int64) * operand.bits
        pair = tl.zeros(mask.shape, tl.int32)
        for i in tl.static_range(2):
            offset = address(at.batch, r, (bit >> 3) + i, n_rows, side.row_length, operand.tiling)
            byte = tl.load(side.elements + offset, mask=mask & ((bit & 7) + operand.bits > 8 * i), other=0)
            pair = pair | (byte.to(tl.int32) << (8 * i))
        tile = pair >> (bit & 7).to(tl.int32)
    else:
        tile = tl.load(
            side.elements + address(at.batch, r, c, n_rows, side.row_length, operand.tiling), mask=mask, other=0.0
        )
    return tile


@triton.jit
def _scales(side: Buffers, at: Window, k: tl.tensor, operand: tl.constexpr, sign: tl.constexpr) -> tl.tensor:
    """As stored, for each row of the tile and each piece of a block along K."""
    r = (at.first + tl.arange(0, operand.height))[:, None]
    i = (k // operand.piece + tl.arange(0, operand.depth // operand.piece))[None, :]
    mask = r < at.stop
    if operand.block_depth != 0 and not operand.whole_steps:
        mask = mask & (i * operand.piece < at.depth)
    p, n_p = r * 0, 1
    if operand.block_height != 0:
        p, n_p = r // operand.block_height, tl.cdiv(at.rows, operand.block_height)
    q = i * 0 if operand.block_depth == 0 else i // (operand.block_depth // operand.piece)
    batch = at.batch * (0 if operand.spans_batch else 1)
    if operand.blocked_along_k:
        block = Place(batch, p * operand.repeat, q, n_p * operand.repeat, side.scale_columns)
    else:
        block = Place(batch, q * operand.repeat, p, side.scale_columns * operand.repeat, n_p)
    offset = block_offset(block, sign, operand.scheme.n_scales, operand.scales_turned, operand.scales_tiling)
    return tl.load(side.scales + offset, mask=mask, other=0.0)


@triton.jit
def _multipliers(side: Buffers, at: Window, k: tl.tensor, operand: tl.constexpr, sign: tl.constexpr) -> tl.tensor:
    scale: tl.constexpr = operand.scheme.scale
    return multiplier(from_stored(_scales(side, at, k, operand, sign), scale), None, scale)


@triton.jit
def _values(side: Buffers, at: Window, k: tl.tensor, operand: tl.constexpr) -> tl.tensor:
    """[height, depth] in the dot's type, times those scales that change within a step."""
    tile = _stored(side, at, k, operand)
    if operand.scheme is None:
        values = transposed_if(tile if tile.dtype == operand.dot_type else widen(tile), operand.transposed)
    elif operand.native_type is not None and operand.scaling != "values":
        if operand.dot_type == tl.bfloat16 and nvidia_from(architecture(), 0):
            values = transposed_if(_fp8_as_bfloat16(tile, operand.short_name), operand.transposed)
        else:
            values = transposed_if(tile.to(operand.native_type, bitcast=True).to(operand.dot_type), operand.transposed)
    elif operand.fp4_pairs and nvidia_from(architecture(), 80):
        values = _fp4_as_bfloat16(tile, _multipliers(side, at, k, operand, 0))
    else:
        codes = tile.to(tl.int32)
        if operand.per_item == 2:
            codes = weave((codes, codes >> 4))
        values = transposed_if(values_of(codes, operand.scheme.element), operand.transposed)
        if operand.scaling == "values":
            pieces = values.reshape(operand.height, operand.depth // operand.piece, operand.piece)
            factors = _multipliers(side, at, k, operand, 0)[:, :, None]
            if operand.scheme.n_scales == 2:
                factors = tl.where(bits_of(pieces) < 0, _multipliers(side, at, k, operand, 1)[:, :, None], factors)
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
    """By way of float32. Triton's own conversion uses an instruction that is four times as slow."""
    return tl.inline_asm_elementwise(_fp8_ptx(short_name), "=r,h", [data], tl.bfloat16, True, 2)


@triton.jit
def _fp4_as_bfloat16(data: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Bytes of two E2M1 codes, times float32 factors that bfloat16 holds exactly, both values of a byte at once.

    The second product copies each nibble to two places, and the mask takes the sign from one and the rest from the
    other. That is the value times 2^-126.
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


@triton.jit(do_not_specialize=["n_parts"])
def add_parts_kernel(
    parts: tl.tensor, out: tl.tensor, size: tl.tensor, n_parts: tl.tensor, most: tl.constexpr, width: tl.constexpr
) -> None:
    """In a fixed order, so that the bits repeat."""
    i = tl.program_id(0) * width + tl.arange(0, width)
    total = tl.zeros([width], tl.float32)
    for part in tl.static_range(most):
        total += tl.load(parts + part * size + i, mask=(i < size) & (part < n_parts), other=0.0)
    tl.store(out + i, convert(total, out.dtype.element_ty), mask=i < size)
