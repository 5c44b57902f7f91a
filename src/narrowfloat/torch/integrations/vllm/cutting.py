"""Cuts a rank's share out of packed weights and joins the pieces, without changing a value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import torch
from torch import Tensor

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import CheckpointError, InvalidValueError
from narrowfloat.torch.integrations.vllm.placeholders import Piece, Slot, Stored, unsupported
from narrowfloat.torch.nn.packed_weight import PackedWeight, view_bits

Matrix: TypeAlias = Quantized | Tensor


def read_slot(slot: Slot, dtype: torch.dtype) -> list[list[Matrix]]:
    """Returns the parts of each matrix in the slot, from top to bottom. Every row must have been loaded once."""
    read, by_matrix = cache(lambda stored: stored.read()), defaultdict(list)
    for piece in slot.pieces:
        by_matrix[piece.target.leading].append(piece)

    def part(piece: Piece, above: Matrix | None) -> Matrix:
        if piece.value is None:
            height = piece.target.rows.stop - piece.target.rows.start
            if isinstance(above, Quantized):
                return _zeros_like(above, height)
            return torch.zeros(height, slot.shape[-1], dtype=dtype, device="cpu")
        if isinstance(piece.value, Tensor):
            return piece.value.to("cpu", dtype)
        stored, (leading, rows, columns, is_transposed) = piece.value
        whole = read(stored)
        if whole.transform or whole.axis != (-2 if is_transposed else -1):
            floats = expand(stored)[(*leading, rows, columns)]
            return floats.mT if is_transposed else floats
        matrix = whole[leading] if leading else whole
        return cut(stored.name, matrix.T, columns, rows) if is_transposed else cut(stored.name, matrix, rows, columns)

    expand, matrices = cache(lambda stored: Stored.expand(stored, dtype)), []
    for leading in [(expert,) for expert in range(slot.shape[0])] if len(slot.shape) == 3 else [()]:
        parts: list[Matrix] = []
        for piece in _in_order(slot, leading, by_matrix[leading]):
            parts.append(part(piece, parts[-1] if parts else None))
        matrices.append(parts)
    return matrices


def _in_order(slot: Slot, leading: tuple[int, ...], pieces: Sequence[Piece]) -> list[Piece]:
    # As with real memory, the last copy to the same rows wins.
    latest = {(piece.target.rows.start, piece.target.rows.stop): piece for piece in pieces}
    row, (height, width) = 0, slot.shape[-2:]
    for start, stop in (*sorted(latest), (height, height)):
        if start > row:
            expert = f"expert {leading[0]} of " if leading else ""
            raise CheckpointError(
                f"--quantization narrowfloat: the checkpoint lacks rows {row} to {start} of {expert}{slot.name}",
                "check its config and its files",
            )
        if start < row or (stop > start and latest[start, stop].target.columns != slice(0, width)):
            raise unsupported(slot.name, "does not fill it with whole rows, once each")
        row = stop
    return [latest[rows] for rows in sorted(latest)]


def cut(name: str, matrix: Quantized, rows: slice, columns: slice) -> Quantized:
    """Returns a rank's rows and columns. Columns must be cut between blocks, and rows can be cut anywhere."""
    matrix, (height, length) = matrix.with_layout("plain"), matrix.scheme.block
    if length and (columns.start % length or (columns.stop % length and columns.stop != matrix.shape[1])):
        raise InvalidValueError(
            f"--quantization narrowfloat: a rank would get columns {columns.start} to {columns.stop} of {name}, "
            f"which splits the blocks of {length} in {matrix.scheme}",
            "lower --tensor-parallel-size, or use --pipeline-parallel-size",
        )
    if height and rows.start % height:
        matrix = _with_row_scales(matrix)
    return matrix[rows, columns]


def join(parts: Sequence[Quantized]) -> Quantized:
    """Concatenates the rows of matrices for which `can_join` holds. The result has the first one's tensor scale."""
    first, height = parts[0], parts[0].scheme.block[0]
    if len(parts) == 1:
        return first
    is_aligned = height and not any(part.shape[0] % height for part in parts[:-1])
    is_same = all(part.scheme == first.scheme for part in parts)
    packed = [PackedWeight(part if is_aligned and is_same else _with_row_scales(part)) for part in parts]
    elements, scales = torch.cat([each.elements for each in packed]), torch.cat([each.scales for each in packed])
    shape = (len(elements), first.shape[1])
    return view_bits(elements, scales, packed[0].tensor_scale, packed[0].scheme, shape, -1)


def can_join(first: Matrix, second: Matrix) -> bool:
    """Returns whether both are quantized, and their schemes differ at most in the height of a block."""
    if not (isinstance(first, Quantized) and isinstance(second, Quantized)):
        return False
    one, other = (replace(each.scheme, block=(1, each.scheme.block[1])) for each in (first, second))
    return one == other


def share_tensor_scale(parts: Sequence[Quantized]) -> bool:
    return len({None if part.tensor_scale is None else float(part.tensor_scale) for part in parts}) == 1


def _with_row_scales(matrix: Quantized) -> Quantized:
    """Returns the same values with blocks one row high, by repeating the scales."""
    height, length = matrix.scheme.block
    if height == 1:
        return matrix
    packed, rows = PackedWeight(matrix), matrix.shape[0]
    scales = packed.scales[torch.arange(rows, device=packed.device) // (height or rows)]
    scheme = replace(matrix.scheme, block=(1, length))
    return view_bits(packed.elements, scales, packed.tensor_scale, scheme, matrix.shape, -1)


def _zeros_like(matrix: Quantized, height: int) -> Quantized:
    """Returns rows of zeros that can be joined to the matrix."""
    row = _with_row_scales(matrix[:1])
    packed = PackedWeight(row)
    zeros, scales = packed.elements.new_zeros(height, packed.elements.shape[1]), packed.scales.repeat(height, 1)
    return view_bits(zeros, scales, packed.tensor_scale, row.scheme, (height, matrix.shape[1]), -1)
