"""Checks the output of your own quantization kernel, and says what is likely wrong with it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array, logical_codes, with_framework
from narrowfloat.arrays.imports import to_buffer_or_array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends.interface import Buffer
from narrowfloat.backends.reference.hadamard import hadamard
from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.formats.dtypes import DType, float32
from narrowfloat.formats.layouts import LAYOUTS
from narrowfloat.formats.rules import ROUNDINGS, parse_rule
from narrowfloat.ops.cast import cast
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.eager.arguments import to_float_buffer
from narrowfloat.ops.eager.dequantize import scales_buffer
from narrowfloat.ops.quantize import quantize

__all__ = ["assert_close"]

_DETERMINISTIC = tuple(mode for mode in ROUNDINGS if mode != "stochastic")
_MIN_SYSTEMATIC_BLOCKS = 4  # fewer differing scales than this may match another rule by chance


def assert_close(
    actual: Any,
    expected: Any,
    *,
    scale_rule: str | None = None,
    tensor_scale: Any = None,
    rounding: str = "nearest_even",
    saturate: bool = True,
    rtol: float = 0.0,
    scale_steps: int = 1,
) -> None:
    """Raises AssertionError unless every element of `actual` is right for the scale that its block got.

    A kernel whose input differs in the last bit may put a block's maximum on the other side of a threshold. So a
    scale may be one step off, and the block is then compared with `expected` quantized under that scale. No
    element may be wrong. Scales that all follow another rule, or are all off by the same step, are a failure. A block
    of zeros may have any finite scale, 0 equals -0, and NaN equals NaN.

    Args:
        actual: A `Quantized`, or for a cast an `Array` or a framework's narrow array.
        expected: The values before quantization, which is the stricter test, or a quantized result to compare with.
        scale_rule: The rule that should have chosen the scales, as in `quantize`.
        tensor_scale: The tensor scale that should have been used, as in `quantize`.
        rounding: How the elements should have been rounded, as in `cast`. It cannot be "stochastic".
        saturate: For a cast, whether overflow should have saturated, as in `cast`.
        rtol: The relative error that the kernel's own values may have against `expected` before it rounds them.
        scale_steps: By how many codes a scale may be off, beyond the whole codes that `rtol` accounts for.
    """
    __tracebackhide__ = True
    if rounding not in _DETERMINISTIC:
        raise InvalidValueError(f"assert_close: rounding is {rounding!r}", f"choose from {', '.join(_DETERMINISTIC)}")
    if not 0 <= rtol < 1 or scale_steps < 0:
        raise InvalidValueError(
            f"assert_close: rtol is {rtol} and scale_steps {scale_steps}", "pass 0 <= rtol < 1 and scale_steps >= 0"
        )
    actual, expected = _on_host(actual), _on_host(expected)
    has_values = isinstance(expected, np.ndarray)
    if isinstance(actual, np.ndarray) or not (has_values or type(actual) is type(expected)):
        raise InvalidTypeError(
            f"assert_close: cannot compare {type(actual).__name__} against {type(expected).__name__}",
            "pass a Quantized or a narrow array, then the values or another of the same kind",
        )
    if not has_values and (scale_rule or tensor_scale is not None or rtol):
        raise InvalidValueError(
            "assert_close: scale_rule, tensor_scale and rtol need unquantized values", "pass those as expected"
        )
    if (scale_rule or tensor_scale is not None) if isinstance(actual, Array) else not saturate:
        raise InvalidValueError("assert_close: saturate is for a cast, and scale_rule and tensor_scale for a Quantized")

    described = ("dtype",) if isinstance(actual, Array) else ("scheme", "axis", "transform")
    for name in ("shape", *(() if has_values else described)):
        if getattr(actual, name) != getattr(expected, name):
            raise AssertionError(f"The {name} is {getattr(actual, name)}, but {getattr(expected, name)} was expected.")

    actual, expected = _with_an_axis(actual), _with_an_axis(expected)
    with np.errstate(all="ignore"):
        if isinstance(actual, Array):
            failure = _cast_failure(actual, expected, rounding, saturate, rtol)
        else:
            target, inner, outer = _expectation(actual, expected, scale_rule, tensor_scale, rounding, rtol)
            checker = _Checker(target, inner, outer, has_values, rounding, scale_steps, rtol)
            failure = _quantize_failure(replace(actual, transform=None), checker)
    if failure:
        raise AssertionError(failure)


def _expectation(
    like: Quantized, expected: Any, scale_rule: str | None, tensor_scale: Any, rounding: str, rtol: float
) -> tuple[Quantized, Buffer, Buffer]:
    """Returns the first three fields of a `_Checker`, with any transform applied and no longer recorded."""
    if isinstance(expected, Quantized):
        target = replace(expected, transform=None)
        return target, *_source_ranges(target)
    x = expected.astype(np.float32)
    x = hadamard(x, like.transform, like.axis) if like.transform else x
    target = quantize(
        x, like.scheme, axis=like.axis, scale_rule=scale_rule, tensor_scale=tensor_scale, rounding=rounding
    )
    return target, x * np.float32(1 - rtol), x * np.float32(1 + rtol)


def _cast_failure(actual: Array, expected: Any, rounding: str, saturate: bool, rtol: float) -> str | None:
    def rounded(factor: float, mode: str, clamps: bool) -> Array:
        if isinstance(expected, Array):
            return expected
        return cast(expected.astype(np.float64) * factor, actual.dtype, rounding=mode, saturate=clamps)

    def find_wrong(array: Array, mode: str = rounding, clamps: bool = saturate) -> Buffer:
        """Returns a mask of the wrong elements."""
        values, ends = dequantize(array), [dequantize(rounded(1 + side * rtol, mode, clamps)) for side in (-1, 1)]
        between = (np.fmin(*ends) <= values) & (values <= np.fmax(*ends))
        return ~(between | np.isnan(values) & np.isnan(ends).any(axis=0))

    def causes() -> Iterator[str]:
        if actual.dtype.bits == 4 and not find_wrong(_swap_nibbles(actual)).any():
            yield "swapped nibbles"
        if isinstance(expected, Array):
            yield from _tie_rules(actual, expected, wrong)
            return
        yield from (_mode_cause(mode) for mode in _DETERMINISTIC if not find_wrong(actual, mode).any())
        if not find_wrong(actual, clamps=not saturate).any():
            yield f"overflow as with saturate={not saturate}"

    wrong = find_wrong(actual)
    if not wrong.any():
        return None
    first = _first(wrong)
    both = _element(actual, first), _element(rounded(1, rounding, saturate), first)
    return _message(wrong, str(first), both, next(causes(), None))


def _quantize_failure(actual: Quantized, checker: "_Checker") -> str | None:
    wrong, moved = checker.wrong(actual), checker.steps(actual) > 0
    rule = checker.other_rule(actual) if moved.sum() >= (1 if wrong.any() else _MIN_SYSTEMATIC_BLOCKS) else None
    if rule and not wrong.any():
        wrong = _per_element(moved, actual)
    if not wrong.any():
        return None
    first = _first(wrong)
    block = tuple(int(index[i]) for index, i in zip(_block_indices(actual), first, strict=True))
    cause = f"another scale rule: {rule}" if rule else next(_causes(actual, checker), None)
    both = _scaled_element(actual, first), _scaled_element(checker.target, first)
    return _message(wrong, f"{first}, in block {block}", both, cause)


@dataclass(frozen=True)
class _Checker:
    """An expected result, and the range that each element's value was in before rounding."""

    target: Quantized
    inner: Buffer  # the end nearer to zero
    outer: Buffer
    has_values: bool
    rounding: str
    scale_steps: int
    rtol: float

    @cached_property
    def zero_blocks(self) -> Buffer:
        """A mask of the scales of all-zero blocks. Producers disagree about those, and no value depends on them."""
        owners = _per_element(np.arange(np.prod(shape := self.target.scales.shape)).reshape(shape), self.target)
        free = np.ones(shape, bool)
        free.flat[owners[dequantize(self.target) != 0]] = False
        return free

    def steps(self, q: Quantized) -> Buffer:
        """Returns by how many codes each scale is off."""
        return np.where(self.zero_blocks, 0, _steps(scales_buffer(q), scales_buffer(self.target)))

    def allowed_steps(self, dtype: DType) -> int:
        """Returns by how many codes a scale may be off. Neighbouring codes differ by at least eps / 2, relatively."""
        return self.scale_steps + int(2 * self.rtol / dtype.eps)

    def wrong(self, q: Quantized) -> Buffer:
        """Returns a mask of the elements that are wrong or have a wrong scale."""
        steps = _per_element(self.steps(q), q)
        moved, near = steps > 0, steps <= self.allowed_steps(q.scheme.scale)
        if q.tensor_scale is not None and not self.zero_blocks.all():
            t_steps = _per_matrix(_steps(q.tensor_scale, self.target.tensor_scale))
            moved, near = moved | (t_steps > 0), near & (t_steps <= self.allowed_steps(float32))
        values, wanted = dequantize(q), dequantize(self.target)
        right = (values == wanted) | (np.isnan(values) & np.isnan(wanted))
        needs_recheck = near & (moved | self.has_values) & ~np.isnan(wanted)
        if (needs_recheck & ~right).any():
            ends = [dequantize(self._requantize(x, q, scales=q.scales)) for x in (self.inner, self.outer)]
            right |= needs_recheck & (np.minimum(*ends) <= values) & (values <= np.maximum(*ends))
        both_nan = _per_element(np.isnan(_scale_values(q)) & np.isnan(_scale_values(self.target)), q)
        return ~(right & near | both_nan)

    def other_rule(self, q: Quantized) -> str | None:
        """Names a rule that gives all the scales of `q`, unless one gives both those and the expected scales."""
        inner, outer = self.inner, self.outer
        if not self.has_values:  # both results say something about the values
            q_inner, q_outer = _source_ranges(q)
            inner, outer = np.maximum(abs(inner), abs(q_inner)), np.minimum(abs(outer), abs(q_outer))

        def fits(result: Quantized, rule: str) -> bool:
            ends = (self._requantize(np.copysign(x, self.outer), result, scale_rule=rule) for x in (inner, outer))
            low, high, scales = map(_scale_values, (*ends, result))
            return not (((scales < low) | (scales > high)) & ~self.zero_blocks).any()

        explains = []
        for rule in q.scheme.rules:
            if (self.has_values or not parse_rule("assert_close", q.scheme, rule).is_search) and fits(q, rule):
                if fits(self.target, rule):
                    return None
                explains.append(repr(rule))
        if not explains and q.scheme.scale.is_narrow:  # such as a wrong emax
            shifts = np.unique((q.scales.codes().astype(int) - self.target.scales.codes())[~self.zero_blocks])
            explains = [f"the expected code {shifts[0]:+} in every block"] if len(shifts) == 1 else []
        lenient = replace(self, scale_steps=1 << 32)
        return " or ".join(explains) if explains and not lenient.wrong(q).any() else None

    def _requantize(self, x: Buffer, like: Quantized, **options: Any) -> Quantized:
        t = like.tensor_scale
        if t is not None:  # one that quantize would refuse is wrong anyway
            t = np.where(np.isfinite(t) & (t > 0), t, np.float32(1))
        return quantize(x, like.scheme, axis=like.axis, tensor_scale=t, rounding=self.rounding, **options)


def _causes(q: Quantized, checker: _Checker) -> Iterator[str]:
    """Yields each mistake that would explain all the wrong elements."""
    for cause, repaired in _storage_repairs(q):
        if not checker.wrong(repaired).any():
            yield cause
    if checker.has_values:
        for mode in _DETERMINISTIC:
            target = replace(checker, rounding=mode)._requantize(
                checker.inner, checker.target, scales=checker.target.scales
            )
            if not replace(checker, target=target, rounding=mode).wrong(q).any():
                yield _mode_cause(mode)
    elif not checker.steps(q).any():
        yield from _tie_rules(q.elements, checker.target.elements, checker.wrong(q))


def _mode_cause(mode: str) -> str:
    return f"another {'tie rule' if mode.startswith('nearest') else 'rounding mode'}: {mode!r}"


def _tie_rules(actual: Array, expected: Array, wrong: Buffer) -> Iterator[str]:
    """Yields a tie rule that explains the errors: nearest_even takes the even code, the others a fixed neighbour."""
    theirs, ours = (each.codes()[wrong].astype(int) for each in (actual, expected))
    for step, mode in ((1, "nearest_away"), (-1, "nearest_toward_zero")):
        if (theirs - ours == step).all() and (ours % 2 == 0).all():
            yield _mode_cause(mode)


def _swap_nibbles(array: Array) -> Array:
    packed = array.pack()
    return replace(packed, data=packed.data << 4 | packed.data >> 4)


def _storage_repairs(q: Quantized) -> Iterator[tuple[str, Quantized]]:
    """Yields each common mistake of storage, and `q` with that mistake undone."""
    if q.scheme.element.bits == 4:
        yield "swapped nibbles", replace(q, elements=_swap_nibbles(q.elements))
    if q.tensor_scale is not None:
        yield "a reciprocal tensor scale", replace(q, tensor_scale=1 / q.tensor_scale)
    elif not isinstance(q.scales, Array):
        yield "reciprocal scales", replace(q, scales=(1 / q.scales).astype(q.scales.dtype))
    if isinstance(q.scales, Array) and q.ndim > 1:
        for name in sorted(LAYOUTS.keys() - {q.layout}):
            with suppress(InvalidValueError):  # the bytes do not fit that layout
                raw = Array.from_codes(q.scales.data, q.scheme.scale)
                if name == "plain":
                    raw = (raw.T if q.scales.transposed else raw)[tuple(map(slice, q.scales.shape))]
                if not LAYOUTS[name].elements:
                    repaired = replace(q.with_layout("plain"), scales=raw, layout=name)
                    yield f"swizzled scales: they are stored as {name!r} has them, not as {q.layout!r}", repaired


def _on_host(x: Any) -> Any:
    """Returns `x` as a `Quantized`, an `Array` or values, held in NumPy."""
    if isinstance(x, Quantized):
        return x.to_numpy()
    array = to_buffer_or_array("assert_close", x)[0]
    if not isinstance(array, Array):
        return frameworks.as_numpy(to_float_buffer("assert_close", x)[0])
    return with_framework(array, "numpy")


def _with_an_axis(x: Any) -> Any:
    if x.ndim:
        return x
    if isinstance(x, Quantized):
        return replace(x, elements=x.elements[None], scales=x.scales if x.scales.ndim else x.scales[None])
    return x[None]


def _per_matrix(t: Buffer) -> Buffer:
    """Reshapes a tensor scale to broadcast over the elements."""
    return t[..., None, None] if t.ndim else t


def _scale_values(q: Quantized) -> Buffer:
    return dequantize(q.scales) if isinstance(q.scales, Array) else q.scales.astype(np.float32)


def _steps(a: Buffer, b: Buffer) -> Buffer:
    """Returns how many codes apart `a` and `b` are."""
    a, b = (np.asarray(each).view(f"u{each.itemsize}").astype(np.int64) for each in (a, b))
    return np.abs(a - b)


def _per_element(per_block: Buffer, q: Quantized) -> Buffer:
    """Expands an array with one entry per scale to one entry per element."""
    index = list(np.ix_(*_block_indices(q)))
    if q.scheme.signed_scales:
        index[q.axis] = 2 * index[q.axis] + np.signbit(dequantize(q.elements))
    return np.broadcast_to(per_block[tuple(index)], q.shape)


def _block_indices(q: Quantized) -> list[Buffer]:
    sides, counts = q.scheme.block_shape(q.ndim, q.axis), q.scales.shape
    per_matrix = [axis < q.ndim - 2 and count > 1 and q.axis >= -2 for axis, count in enumerate(counts)]
    return [
        np.arange(n) // (side or (1 if own else n + 1)) for n, side, own in zip(q.shape, sides, per_matrix, strict=True)
    ]


def _source_ranges(q: Quantized) -> tuple[Buffer, Buffer]:
    """Returns both ends of the range of values that round to each element. The largest may have been clipped."""
    dtype = q.scheme.element
    grid = np.array([dtype.value(code) for code in range(dtype.max_code + 1)], np.float32)
    edges = np.concatenate([[0], (grid[1:] + grid[:-1]) / 2, [2.0**dtype.maxexp * (1 - 2.0**-20)]]).astype(np.float32)
    code = np.minimum(logical_codes(q.elements) & dtype.magnitude_mask, dtype.max_code)
    unit = np.copysign(_per_element(_scale_values(q), q), dequantize(q.elements))
    if q.tensor_scale is not None:
        unit = unit * _per_matrix(q.tensor_scale)
    return edges[code] * unit, np.clip(edges[code + 1] * unit, -float32.max, float32.max)


def _first(wrong: Buffer) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))


def _element(array: Array, index: tuple[int, ...]) -> str:
    one = array[index]
    return f"element {dequantize(one):g} (code {one.codes():#04x})"


def _scaled_element(q: Quantized, index: tuple[int, ...]) -> str:
    scale = f"scale {_per_element(_scale_values(q), q)[index]:.9g}"
    if isinstance(q.scales, Array):
        scale += f" (code {_per_element(scales_buffer(q), q)[index]})"
    if q.tensor_scale is not None:
        scale += f", tensor scale {q.tensor_scale[index[: q.tensor_scale.ndim]]:.9g}"
    return f"{scale}, {_element(q.elements, index)}, value {dequantize(q)[index]:.9g}"


def _message(wrong: Buffer, where: str, both: tuple[str, str], cause: str | None) -> str:
    return (
        f"{np.count_nonzero(wrong)} of {wrong.size} elements are wrong. The first is {where}:\n"
        f"  actual:   {both[0]}\n  expected: {both[1]}" + (f"\nLikely cause: {cause}." if cause else "")
    )
