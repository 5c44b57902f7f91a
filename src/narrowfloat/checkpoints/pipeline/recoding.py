"""Re-encodes a quantized tensor in another scheme without changing any value."""

import enum
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowfloat.arrays.array import Array, arrange
from narrowfloat.arrays.quantized import Quantized, assemble
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.pipeline.chunks import row_chunks
from narrowfloat.formats.dtypes import ALL_DTYPES, DType, float8_e8m0fnu
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.dequantize import dequantize


class Change(enum.IntEnum):
    """The change that is needed to go from one scheme to another, in increasing order of cost."""

    NONE = 0
    WIDER_SCALES = 1
    REPEATED_SCALES = 2
    NARROWER_SCALES = 3  # exact only if the scales happen to fit
    WIDER_ELEMENTS = 4  # likewise
    MERGED_SCALES = 5  # likewise, as when NVFP4 was made from MXFP4
    REQUANTIZING = 6


class Scales(NamedTuple):
    blocks: NDArray[Any]
    tensor: Any


@cache
def change(source: Scheme, target: Scheme) -> Change:
    if source == target:
        return Change.NONE
    sides = zip(source.block, target.block, strict=True)
    splits = all(old is None or (new is not None and old % new == 0) for old, new in sides)
    if source.signed_scales or target.signed_scales:
        return Change.REQUANTIZING
    if not splits:
        return Change.MERGED_SCALES if _merges(source, target) else Change.REQUANTIZING
    if source.element != target.element:
        is_wider = source.element.bits < target.element.bits and _holds(target.element, source.element)
        return Change.WIDER_ELEMENTS if is_wider else Change.REQUANTIZING
    if not _holds(target.scale, source.scale) or source.tensor_scaled > target.tensor_scaled:
        return Change.NARROWER_SCALES
    return Change.WIDER_SCALES if source.block == target.block else Change.REPEATED_SCALES


def _merges(source: Scheme, target: Scheme) -> bool:
    """Whether `target` is an MX scheme of the same elements, each of whose blocks is several of `source`'s."""
    (across, old), (target_across, new) = source.block, target.block
    is_alike = source.element == target.element and target.scale == float8_e8m0fnu and across == target_across == 1
    return is_alike and old is not None and new is not None and new > old and new % old == 0


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether `wide` can represent every finite value of `narrow`."""
    return (
        wide.mantissa_bits >= narrow.mantissa_bits
        and wide.max >= narrow.max
        and wide.smallest_subnormal <= narrow.smallest_subnormal
    )


def stored_plainly(value: Quantized) -> Quantized:
    """Returns the same tensor packed, in the plain layout, and with blocks that run along the stored rows."""
    value = value if value.layout == "plain" else value.with_layout("plain")
    transposed, scales = value.axis == -2, value.scales
    if isinstance(scales, Array):
        scales = arrange(scales, True, transposed, None)
    return assemble(value, elements=arrange(value.elements, True, transposed, None), scales=scales)


def needs_new_tensor_scale(source: Scheme, target: Scheme) -> bool:
    """Whether `rescale` needs a tensor scale from `power_of_two_scale`."""
    return target.tensor_scaled and not source.tensor_scaled and not _holds(target.scale, source.scale)


@np.errstate(all="ignore")
def power_of_two_scale(value: Quantized, target: Scheme, skip_zeros: bool = False) -> float:
    """Returns the tensor scale that puts the largest block scale in the top binade of `target`'s scale dtype.

    `skip_zeros` ignores the scales of all-zero blocks, which costs a pass over the elements.
    """
    value = stored_plainly(value.T if value.axis == -2 else value)
    counted: Any = ~_zero_blocks(value) if skip_zeros else True
    if value.scheme.scale == float8_e8m0fnu:  # whose codes are in the order of their values, with NaN last
        codes = value.scales.data
        if (code := codes.max(initial=0, where=counted)) == 255:
            code = codes.max(initial=0, where=counted & (codes < 255))
        largest = math.ldexp(1, int(code) - 127)
    else:
        scales = scale_values(value)
        largest = float(np.max(scales, initial=0, where=counted & np.isfinite(scales)))
    return math.ldexp(1, max(math.frexp(largest)[1] - 1 - target.scale.emax, -126))


@np.errstate(all="ignore")
def rescale(value: Quantized, target: Scheme, tensor_scale: float = 1.0) -> Scales | None:
    """Returns the scales that give `value`'s elements the same values in `target`, or None if there are none.

    The `change` between the schemes must be less than `REQUANTIZING`. `tensor_scale` is used if only `target` has one.
    """
    value = stored_plainly(value.T if value.axis == -2 else value)
    source, t = value.scheme, value.tensor_scale
    is_folded = source.tensor_scaled and not target.tensor_scaled
    is_alike = (source.block, source.scale) == (target.block, target.scale)
    if is_folded and is_alike and target.scale.is_narrow and (t == 1).all():
        return Scales(value.scales.to_numpy(), None)
    # Scales of one byte have only 256 values, so the work is done on those.
    by_table = source.scale.is_narrow and source.scale.bits == 8 and not (is_folded and t.ndim)
    scales = _all_values(source.scale) if by_table else scale_values(value)
    if is_folded:
        scales, t = scales * (t.reshape(*t.shape, 1, 1) if t.ndim else t), None  # in float32, as decoding does it
    elif target.tensor_scaled and not source.tensor_scaled:
        t = np.float32(tensor_scale)

    new = np.float32(1 if source.tensor_scaled or t is None else t)
    stored = (scales / new).astype(target.scale.numpy)
    wrong = (stored.astype(np.float32) * new != scales) & ~np.isnan(scales)
    stored[wrong] = 1  # any scale suits an all-zero block, and other tools often give those the smallest
    if by_table:
        stored, wrong = (_look_up(table, value.scales.data).reshape(value.scales.shape) for table in (stored, wrong))
    if wrong.any() and (wrong & ~_zero_blocks(value)).any():
        return None

    if _merges(source, target):
        merged = _merged(value, stored.view(np.uint8), target)
        return None if merged is None else Scales(merged.view(stored.dtype), t)
    if target.block != (None, None):
        stored = np.broadcast_to(stored, (*value.shape[:-2], *stored.shape[-2:]))
        for axis, old, side in zip((-2, -1), source.block, target.block, strict=True):
            if (count := target.scales_shape(value.shape)[axis]) != stored.shape[axis]:
                stored = stored.take(np.arange(count) // (old // (side or old) if old else max(count, 1)), axis)
    return Scales(np.ascontiguousarray(stored), t)


def _merged(value: Quantized, codes: NDArray[np.uint8], target: Scheme) -> NDArray[np.uint8] | None:
    """Returns one e8m0 code per `target` block, or None if the nonzero blocks of `value` within one disagree."""
    count = (target.block[1] or 1) // (value.scheme.block[1] or 1)

    def agreed(candidates: NDArray[np.uint8], is_exempt: Any) -> NDArray[np.uint8] | None:
        merged = candidates[..., ::count].copy()
        for others in (candidates[..., offset::count] for offset in range(1, count)):
            part = merged[..., : others.shape[-1]]  # the last block may be short
            np.maximum(part, others, out=part)
        is_kept = (merged.repeat(count, -1)[..., : codes.shape[-1]] == codes) | is_exempt
        return merged if is_kept.all() else None

    if (merged := agreed(codes, False)) is not None:
        return merged
    is_exempt = _zero_blocks(value) & (codes != 255)
    return agreed(codes * ~is_exempt, is_exempt)


def recode(value: Quantized, target: Scheme, scales: Scales) -> Quantized:
    """Returns `value` in the scheme `target`, given the `scales` from `rescale`."""
    if value.axis == -2:
        return recode(value.T, target, scales).T
    elements, element = value.elements, target.element
    if element != value.scheme.element:
        table = _all_values(value.scheme.element).astype(element.numpy).view(np.uint8)
        data = np.empty((*value.shape[:-1], element.row_bytes(value.shape[-1])), np.uint8)
        start = 0
        for chunk in row_chunks(elements):
            piece = Array.from_codes(table[chunk.codes()], element).pack().data.reshape(-1)
            data.reshape(-1)[start : start + piece.size] = piece
            start += piece.size
        elements = Array(data, element, value.shape)
    return Quantized(elements, scales.blocks, target, tensor_scale=scales.tensor)


def _all_values(dtype: DType) -> NDArray[np.float32]:
    """Returns every value of a narrow dtype, indexed by code."""
    return np.arange(1 << dtype.bits, dtype=np.uint8).view(dtype.numpy).astype(np.float32)


def _look_up(table: NDArray[Any], codes: NDArray[np.uint8]) -> NDArray[Any]:
    if table.itemsize > 1:
        return table[codes]
    return np.frombuffer(codes.tobytes().translate(table.tobytes()), table.dtype)  # NumPy would widen every index


def has_power_of_two_scales(value: Quantized) -> bool:
    return bool((np.frexp(scale_values(value))[0] == 0.5).all())


def decodes_exactly(entry: Entry, dtype: DType) -> bool:
    """Whether `dtype` holds the tensor's values, as far as its header can tell."""
    element = ALL_DTYPES[entry.dtype]
    if entry.scheme is None:
        return _holds(dtype, element)
    return not entry.scheme.scale.has_zero and not entry.transform and dtype.exponent_bits >= 8


def scale_values(value: Quantized) -> NDArray[np.float32]:
    scales: Any = value.scales
    return np.asarray(dequantize(scales) if isinstance(scales, Array) else scales, np.float32)


def _zero_blocks(value: Quantized) -> NDArray[np.bool_]:
    """Returns a mask of the all-zero blocks, in the shape of the scales."""
    element, (height, width), pieces = value.scheme.element, value.scheme.block, []
    for chunk in row_chunks(value.elements):
        found = chunk.codes() & (element.magnitude_mask if element.has_negative_zero else 255)
        found = np.maximum.reduceat(found, range(0, found.shape[-1], width or found.shape[-1]), -1)
        pieces.append(found.reshape(-1))
    found = np.concatenate(pieces).reshape(*value.shape[:-1], -1)
    if height != 1:
        found = np.maximum.reduceat(found, range(0, found.shape[-2], height or found.shape[-2]), -2)
    is_zero: NDArray[np.bool_] = found == 0
    return is_zero if is_zero.shape == tuple(value.scales.shape) else np.asarray(is_zero.all())
