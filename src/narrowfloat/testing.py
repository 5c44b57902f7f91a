"""Checks the output of your own quantization kernel, and says what is likely wrong with it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array, asarray, logical_codes
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends.interface import Buffer
from narrowfloat.backends.reference.hadamard import hadamard
from narrowfloat.errors import InvalidValueError
from narrowfloat.formats.dtypes import float32
from narrowfloat.formats.layouts import LAYOUTS
from narrowfloat.formats.rules import ROUNDINGS, parse_rule
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.arguments import take_values
from narrowfloat.ops.dequantize import dequantize, scales_buffer
from narrowfloat.ops.quantize import quantize

__all__ = ["assert_close"]

_DETERMINISTIC = tuple(mode for mode in ROUNDINGS if mode != "stochastic")
_SYSTEMATIC = 4  # fewer differing scales than this may match another rule by chance


def assert_close(
    actual: Quantized | Array,
    expected: Any,
    *,
    scale_rule: str | None = None,
    tensor_scale: Any = None,
    rounding: str = "nearest_even",
    rtol: float = 0.0,
    scale_steps: int = 1,
) -> None:
    """Raises AssertionError unless every element of `actual` is right for the scale that its block got.

    A kernel whose input differs in the last bit may put a block's maximum on the other side of a threshold. So a
    scale may be one step off, and the block is then judged against the expectation quantized under that scale. No
    element may be wrong. Scales that all follow another rule are a failure. 0 equals -0, and NaN equals NaN.

    Args:
        expected: the values before quantization, which is the sharper test, or a quantized result to compare with.
        scale_rule, tensor_scale, rounding: how values are to be quantized, as in `quantize`.
        rtol: how far, relatively, the kernel's own values may be from `expected` values before it rounds them.
        scale_steps: how many codes a scale may be off.
    """
    __tracebackhide__ = True
    if rounding not in _DETERMINISTIC:
        raise InvalidValueError(f"assert_close: rounding is {rounding!r}; choose from {', '.join(_DETERMINISTIC)}")
    found = _on_host(actual)
    if isinstance(expected, Quantized | Array):
        if scale_rule or tensor_scale is not None or rtol:
            raise InvalidValueError(
                "assert_close: scale_rule, tensor_scale and rtol are for values; pass those instead"
            )
        target = _on_host(expected)
        _check_same(found, target, ("shape", "scheme", "axis", "transform"))
        judge = _Judge(target := replace(target, transform=None), *_sources(target), False, rounding, scale_steps)
    else:
        x = frameworks.as_numpy(take_values("assert_close", expected)[0]).astype(np.float32)
        _check_same(found, x, ("shape",))
        x = hadamard(x, found.transform, found.axis) if found.transform else x
        options = {"scale_rule": scale_rule} if isinstance(actual, Quantized) else {"scales": 1.0}
        target = quantize(x, found.scheme, axis=found.axis, tensor_scale=tensor_scale, rounding=rounding, **options)
        judge = _Judge(target, x * np.float32(1 - rtol), x * np.float32(1 + rtol), True, rounding, scale_steps)

    found = replace(found, transform=None)
    wrong, rule = judge.wrong(found), judge.other_rule(found)
    if rule and not wrong.any():
        wrong = _spread(_steps(scales_buffer(found), scales_buffer(judge.target)) > 0, found)
    if wrong.any():
        cause = f"another scale rule: {rule}" if rule else next(_causes(found, judge), None)
        raise AssertionError(_report(found, judge.target, wrong) + (f"\nLikely cause: {cause}." if cause else ""))


@dataclass(frozen=True)
class _Judge:
    """An expected result, and for each element the range that its value was in before rounding."""

    target: Quantized
    inner: Buffer  # the end nearer to zero
    outer: Buffer
    has_values: bool
    rounding: str
    scale_steps: int

    def wrong(self, q: Quantized) -> Buffer:
        """Which elements are wrong, or are under a wrong scale."""
        steps = _spread(_steps(scales_buffer(q), scales_buffer(self.target)), q)
        if q.tensor_scale is not None:
            t_steps = _steps(q.tensor_scale, self.target.tensor_scale)
            steps = np.maximum(steps, t_steps[..., None, None] if t_steps.ndim else t_steps)
        values, wanted = dequantize(q), dequantize(self.target)
        right = (values == wanted) | (np.isnan(values) & np.isnan(wanted))
        judged_anew = (steps <= self.scale_steps) & ((steps > 0) | self.has_values) & ~np.isnan(wanted)
        if (judged_anew & ~right).any():
            ends = [dequantize(self._again(x, q, scales=q.scales)) for x in (self.inner, self.outer)]
            right |= judged_anew & (np.minimum(*ends) <= values) & (values <= np.maximum(*ends))
        both_nan = _spread(np.isnan(_scale_values(q)) & np.isnan(_scale_values(self.target)), q)
        return ~(right & (steps <= self.scale_steps) | both_nan)

    def other_rule(self, q: Quantized) -> str | None:
        """A rule that gives all of `q`'s scales, if none gives both those and the expected ones."""
        steps = _steps(scales_buffer(q), scales_buffer(self.target))
        if np.count_nonzero(steps) < _SYSTEMATIC:
            return None
        ours, theirs = _scale_values(self.target), _scale_values(q)
        inner, outer = self.inner, self.outer
        if not self.has_values:  # both results say something about the values
            q_inner, q_outer = _sources(q)
            inner, outer = np.maximum(abs(inner), abs(q_inner)), np.minimum(abs(outer), abs(q_outer))
        explains = []
        for rule in q.scheme.rules:
            if self.has_values or not parse_rule("assert_close", q.scheme, rule).is_search:
                low, high = (
                    _scale_values(self._again(np.copysign(x, self.outer), q, scale_rule=rule)) for x in (inner, outer)
                )
                fits_theirs, fits_ours = (not ((s < low) | (s > high)).any() for s in (theirs, ours))
                if fits_theirs and fits_ours:
                    return None
                explains += [rule] * fits_theirs
        lenient = replace(self, scale_steps=1 << 32)
        return " or ".join(map(repr, explains)) if explains and not lenient.wrong(q).any() else None

    def _again(self, x: Buffer, like: Quantized, **options: Any) -> Quantized:
        t = like.tensor_scale
        if t is not None:  # one that quantize would refuse is wrong anyway
            t = np.where(np.isfinite(t) & (t > 0), t, np.float32(1))
        return quantize(x, like.scheme, axis=like.axis, tensor_scale=t, rounding=self.rounding, **options)


def _causes(q: Quantized, judge: _Judge) -> Iterator[str]:
    """The mistakes whose undoing makes everything right."""
    for cause, mended in _undone(q):
        if not judge.wrong(mended).any():
            yield cause
    if judge.has_values:
        for mode in _DETERMINISTIC:
            target = replace(judge, rounding=mode)._again(judge.inner, judge.target, scales=judge.target.scales)
            if not replace(judge, target=target, rounding=mode).wrong(q).any():
                yield f"another {'tie rule' if mode.startswith('nearest') else 'rounding mode'}: {mode!r}"
    elif not _steps(scales_buffer(q), scales_buffer(judge.target)).any():
        # At a tie, nearest_even takes the even code and the other rules always the same neighbour.
        differs = judge.wrong(q)
        theirs, ours = (logical_codes(each.elements)[differs].astype(int) for each in (q, judge.target))
        for step, mode in ((1, "nearest_away"), (-1, "nearest_toward_zero")):
            if (theirs - ours == step).all() and (ours % 2 == 0).all():
                yield f"another tie rule: {mode!r}"


def _undone(q: Quantized) -> Iterator[tuple[str, Quantized]]:
    """`q` with each mistake of storage undone."""
    if q.scheme.element.bits == 4:
        packed = q.elements.pack()
        yield "swapped nibbles", replace(q, elements=replace(packed, data=packed.data << 4 | packed.data >> 4))
    with np.errstate(all="ignore"):
        if q.tensor_scale is not None:
            yield "a reciprocal tensor scale", replace(q, tensor_scale=1 / q.tensor_scale)
        elif not isinstance(q.scales, Array):
            yield "reciprocal scales", replace(q, scales=(1 / q.scales).astype(q.scales.dtype))
    if isinstance(q.scales, Array) and q.ndim > 1:
        for name in LAYOUTS.keys() - {q.layout}:
            with suppress(InvalidValueError):  # the bytes do not fit that layout
                raw = Array.from_codes(q.scales.data, q.scheme.scale)
                if name == "plain":
                    raw = (raw.T if q.scales.transposed else raw)[tuple(map(slice, q.scales.shape))]
                if not LAYOUTS[name].elements:
                    mended = replace(q.with_layout("plain"), scales=raw, layout=name)
                    yield f"swizzled scales: they are stored as {name!r} has them, not as {q.layout!r}", mended


def _on_host(x: Any) -> Quantized:
    if isinstance(x, Quantized):
        return x.to_numpy()
    array = asarray(x).to("cpu")
    scheme = Scheme(element=array.dtype, block=(None, None), scale=float32)
    return Quantized(array, np.ones((1,) * array.ndim, np.float32), scheme).to_numpy()


def _check_same(actual: Quantized, expected: Any, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(actual, name) != getattr(expected, name):
            raise AssertionError(f"The {name} is {getattr(actual, name)}, but {getattr(expected, name)} was expected.")


def _scale_values(q: Quantized) -> Buffer:
    return dequantize(q.scales) if isinstance(q.scales, Array) else q.scales.astype(np.float32)


def _steps(a: Buffer, b: Buffer) -> Buffer:
    """How many codes apart."""
    a, b = (np.asarray(each).view(f"u{each.itemsize}").astype(np.int64) for each in (a, b))
    return np.abs(a - b)


def _spread(per_block: Buffer, q: Quantized) -> Buffer:
    """For each element, the entry of its scale."""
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


def _sources(q: Quantized) -> tuple[Buffer, Buffer]:
    """The ends of the range of values that round to each element. A largest one may have been clipped."""
    dtype = q.scheme.element
    grid = np.array([dtype.value(code) for code in range(dtype.max_code + 1)], np.float32)
    edges = np.concatenate([[0], (grid[1:] + grid[:-1]) / 2, [2.0**dtype.maxexp * (1 - 2.0**-20)]]).astype(np.float32)
    code = np.minimum(logical_codes(q.elements) & dtype.magnitude_mask, dtype.max_code)
    unit = np.copysign(_spread(_scale_values(q), q), dequantize(q.elements))
    if q.tensor_scale is not None:
        unit = unit * (q.tensor_scale[..., None, None] if q.tensor_scale.ndim else q.tensor_scale)
    with np.errstate(all="ignore"):
        return edges[code] * unit, np.clip(edges[code + 1] * unit, -float32.max, float32.max)


def _report(actual: Quantized, expected: Quantized, wrong: Buffer) -> str:
    first = tuple(int(i) for i in np.argwhere(np.atleast_1d(wrong))[0][: wrong.ndim])
    block = tuple(int(index[i]) for index, i in zip(_block_indices(actual), first, strict=True))
    lines = [f"{np.count_nonzero(wrong)} of {wrong.size} elements are wrong. The first is {first}, in block {block}:"]
    for name, q in (("actual", actual), ("expected", expected)):
        scale = f"scale {_spread(_scale_values(q), q)[first]:.9g}"
        if isinstance(q.scales, Array):
            scale += f" (code {_spread(scales_buffer(q), q)[first]})"
        if q.tensor_scale is not None:
            scale += f", tensor scale {q.tensor_scale[first[: q.tensor_scale.ndim]]:.9g}"
        element = f"element {dequantize(q.elements)[first]:g} (code {logical_codes(q.elements)[first]:#04x})"
        lines.append(f"  {name + ':':9} {scale}, {element}, value {dequantize(q)[first]:.9g}")
    return "\n".join(lines)
