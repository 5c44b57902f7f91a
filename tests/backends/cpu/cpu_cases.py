"""Seeded random calls, each of which compares the CPU back end with the reference."""

import random
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pytest

from narrowfloat.backends import cpu, reference
from narrowfloat.backends.interface import Buffer, Parts, QuantDesc, QuantTask, Rounding
from narrowfloat.backends.reference import blocks
from narrowfloat.backends.tiling import untile
from narrowfloat.errors import InvalidValueError
from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import DTYPES, DType
from narrowfloat.formats.layouts import LAYOUTS, PLAIN, parse_layout
from narrowfloat.formats.rules import ROUNDINGS, parse_rule
from narrowfloat.formats.schemes import SCHEMES, Scheme
from narrowfloat.formats.transforms import Hadamard

ORDINARY = [dtypes.float32, dtypes.bfloat16, dtypes.float16, dtypes.float64]
ELEMENTS = [dtype for dtype in DTYPES.values() if dtype.signed]
SCALES = [dtype for dtype in DTYPES.values() if dtype.has_nan] + [dtypes.float8_e8m0fnu, *ORDINARY[:3]] * 2
SIDES = [1, 1, 2, 3, 8, 16, 24, 32, 48, 64, 128, 256, 512, 1000, None, None]

Check = Callable[[], None]
"""Runs the CPU back end, however it is set up at the time, against results that the reference has already given."""
Place = Callable[[Buffer], Buffer]
"""Copies an input to where a test wants it."""


def on_every_target(check):
    for target in cpu.targets():
        with cpu.use_target(target):
            check()


@pytest.fixture(autouse=True)
def dirty_outputs(monkeypatch):
    """Fresh pages are zero, and would hide padding that nothing writes."""
    allocator = cpu._allocator

    def dirty(shape, dtype):
        out = allocator(shape, dtype)()
        out.view(np.uint8).fill(0xA5)
        return out

    monkeypatch.setattr(cpu, "_allocator", lambda shape, dtype: lambda: dirty(shape, dtype))


def random_check(seed: int, size: int = 12_000, place: Place = np.asarray) -> Check:
    """Returns the check of a random call on up to about `size` elements."""
    pick = random.Random(seed)
    make = pick.choices([_cast, _decode, _packing, _quantize, _dequantize], [3, 1, 1, 10, 3])[0]
    with np.errstate(all="ignore"):
        return make(pick, np.random.default_rng(seed), _shape(pick, size), place)


def _shape(pick: random.Random, size: int) -> tuple[int, int, int]:
    """Returns sides that are often a multiple of some power of two, or just off one."""

    def side(limit: float) -> int:
        unit = pick.choice([1, 16, 32, 64, 128])
        length = round(limit ** pick.choice([pick.random(), 1]))
        return max(1, (length // unit * unit or length) + pick.choice([-1, 0, 0, 0, 1]))

    batch = pick.choice([1, 1, 1, 2, 3])
    first = side((size / batch) ** pick.choice([0.5, 0.5, 1]))
    second = side(max(size / batch / first, 1))
    return (batch, first, second) if pick.random() < 0.5 else (batch, second, first)


def _values(pick: random.Random, rng: np.random.Generator, shape: tuple[int, ...]) -> Buffer:
    dtype = pick.choice(ORDINARY)
    kind = pick.choice(["normal", "normal", "ties", "spread", "extreme", "bits"])
    if kind == "bits":
        return rng.integers(0, 256, (*shape[:-1], shape[-1] * dtype.bits // 8), np.uint8).view(dtype.numpy)
    x = rng.standard_normal(shape)
    if kind == "ties":
        nudges = rng.choice([0, 0, 2.0**-23, -(2.0**-24), 2.0**-40, -(2.0**-40)], shape)
        x = np.round(x * 16) * (1 + nudges) * 2.0 ** rng.integers(-12, 8, (*shape[:-1], 1))
    elif kind == "spread":
        x *= 2.0 ** rng.integers(-20, 20, shape)
    elif kind == "extreme":
        x *= 2.0 ** pick.choice([-1070, -147, -130, -120, 120, 126, 128])
    if pick.random() < 0.3:
        x[..., : pick.randrange(shape[-1] + 1)] *= 0
    if pick.random() < 0.3:
        x.flat[rng.integers(0, x.size, 4)] = [np.nan, -np.nan, np.inf, -np.inf]
    return x.astype(dtype.numpy)


def _rounding(pick: random.Random, stream: int) -> Rounding:
    mode = pick.choice(["nearest_even"] * 6 + ["stochastic", *ROUNDINGS])
    return Rounding(mode, pick.getrandbits(64), stream) if mode == "stochastic" else Rounding(mode)


def _scheme(pick: random.Random) -> Scheme:
    if pick.random() < 0.5:
        return pick.choice(list(SCHEMES.values()))
    scale, along = pick.choice(SCALES), pick.choice(SIDES)
    return Scheme(
        element=pick.choice(ELEMENTS),
        block=(pick.choice([1, along, pick.choice(SIDES)]), along),
        scale=scale,
        tensor_scaled=scale.exponent_bits < 8 and pick.random() < 0.5,
        signed_scales=pick.random() < 0.15,
    )


def _desc(pick: random.Random, scheme: Scheme, shape: tuple[int, int, int], axis: int, rule: str) -> QuantDesc:
    """Returns a random descriptor with the plain layout, not transposed."""
    height, width = scheme.block if axis == -1 else scheme.block[::-1]
    depth = shape[0] if scheme.block == (None, None) and pick.random() < 0.7 else 1
    return QuantDesc(
        scheme,
        shape,
        axis,
        (depth, height or shape[1], width or shape[2]),
        parse_rule("test", scheme, rule),
        packed=pick.random() < 0.85,
        transform=Hadamard(pick.getrandbits(64)) if pick.random() < 0.2 else None,
    )


def _scales(pick: random.Random, rng: np.random.Generator, desc: QuantDesc) -> Buffer:
    """Returns random scales: either typical values or arbitrary bits."""
    dtype, shape = desc.scheme.scale, desc.scales_shape
    if pick.random() < 0.5:
        scales = (2.0 ** rng.uniform(-3, 3, shape)).astype(dtype.numpy)
    else:
        scales = rng.integers(0, 256, (*shape[:-1], shape[-1] * dtype.bits // 8), np.uint8).view(dtype.numpy)
    return scales.view(np.uint8) if dtype.is_narrow else scales


def _tensor_scale(pick: random.Random, rng: np.random.Generator, desc: QuantDesc) -> Buffer | None:
    if not desc.scheme.tensor_scaled:
        return None
    count = pick.choice([1, desc.shape[0] // desc.block[0]])
    return (2.0 ** (rng.uniform(-3, 3, count) + pick.choice([0, 0, -8, -145, 122]))).astype(np.float32)


def _job(pick: random.Random, rng: np.random.Generator, desc: QuantDesc, place: Place) -> QuantTask:
    try:
        layout = parse_layout("test", pick.choice(["plain", *LAYOUTS]), desc.scheme, 3, desc.axis)
    except InvalidValueError:
        layout = PLAIN
    transposed = desc.axis == -2 and (layout.elements is not None or pick.random() < 0.6)
    desc = replace(desc, layout=layout, transposed=transposed)
    scales = place(_scales(pick, rng, desc)) if pick.random() < 0.2 else None
    t = _tensor_scale(pick, rng, desc) if scales is not None or pick.random() < 0.3 else None
    return QuantTask(desc, _rounding(pick, -desc.axis), scales, t if t is None else place(t))


def _cast(pick: random.Random, rng: np.random.Generator, shape: tuple[int, int, int], place: Place) -> Check:
    x, dtype, packed = place(_values(pick, rng, shape[1:])), pick.choice(list(DTYPES.values())), pick.random() < 0.7
    arguments = dtype, _rounding(pick, 0), pick.random() < 0.5, packed
    expected = reference.encode(x, *arguments)
    return lambda: _assert_same(cpu.encode(x, *arguments), expected, dtype, (x.dtype, x.shape, arguments))


def _decode(pick: random.Random, rng: np.random.Generator, shape: tuple[int, int, int], place: Place) -> Check:
    dtype, packed, out = pick.choice(list(DTYPES.values())), pick.random() < 0.7, pick.choice(ORDINARY)
    data = place(_bytes(pick, rng, (shape[1], dtype.row_bytes(shape[2], packed)), dtype))
    arguments = dtype, shape[2], packed, out
    expected = reference.decode(data, *arguments)
    return lambda: _assert_same(cpu.decode(data, *arguments), expected, out, (data.shape, arguments))


def _packing(pick: random.Random, rng: np.random.Generator, shape: tuple[int, int, int], place: Place) -> Check:
    bits, codes = pick.choice([4, 6]), place(rng.integers(0, 256, shape[1:], np.uint8))
    packed = place(reference.pack(codes, bits))

    def check() -> None:
        np.testing.assert_array_equal(cpu.pack(codes, bits), packed, strict=True)
        np.testing.assert_array_equal(cpu.unpack(packed, bits, shape[2]), codes % (1 << bits), strict=True)

    return check


def _quantize(pick: random.Random, rng: np.random.Generator, shape: tuple[int, int, int], place: Place) -> Check:
    x, scheme = place(_values(pick, rng, shape)), _scheme(pick)
    rule, axes = pick.choice(scheme.rules), pick.choice([[-1], [-2], [-1, -2]])
    tasks = [_job(pick, rng, _desc(pick, scheme, shape, axis, rule), place) for axis in axes]
    expected = reference.quantize(x, tasks)

    def check() -> None:
        for task, ours, theirs in zip(tasks, cpu.quantize(x, tasks), expected, strict=True):
            if task.desc.rule.is_search and task.scales is None and ours.scales.tobytes() != theirs.scales.tobytes():
                theirs = _with_equally_good_scales(x, task, theirs, _plain_scales(ours, task.desc))
            assert_same_parts(
                ours, theirs, task.desc, (x.dtype, axes, task.desc, task.rounding, task.scales is not None)
            )

    return check


def _with_equally_good_scales(x: Buffer, task: QuantTask, best: Parts, scales: Buffer) -> Parts:
    """Returns the reference's result under `scales`, whose errors must be the least up to float64 rounding."""
    desc, t = task.desc, best.tensor_scale
    with np.errstate(all="ignore"):
        values = blocks._working_values(x, desc)
        ours, least = (blocks._squared_error(values, each, t, desc) for each in (scales, _plain_scales(best, desc)))
    np.testing.assert_allclose(ours, least, rtol=1e-13)
    differ = (scales != _plain_scales(best, desc)) & ~_is_nan(scales, desc.scheme.scale)
    assert differ.mean() < 0.01 or differ.sum() == 1, "an exact tie goes to the first candidate"
    return reference.quantize(x, [task._replace(scales=scales, tensor_scale=t)])[0]


def _dequantize(pick: random.Random, rng: np.random.Generator, shape: tuple[int, int, int], place: Place) -> Check:
    scheme, out = _scheme(pick), pick.choice(ORDINARY)
    desc = _desc(pick, scheme, shape, pick.choice([-1, -2]), scheme.default_rule)
    elements = _bytes(pick, rng, desc.stored_elements_shape, scheme.element)
    parts = Parts(place(elements), place(_scales(pick, rng, desc)), _tensor_scale(pick, rng, desc))
    expected = reference.dequantize(parts, desc, out)
    return lambda: _assert_same(cpu.dequantize(parts, desc, out), expected, out, desc)


def _bytes(pick: random.Random, rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Buffer:
    """Returns random bytes. Half the time they hold no infinity or NaN, which send a row down another path."""
    data = rng.integers(0, 256, shape, np.uint8)
    if dtype.has_nan and pick.random() < 0.5:
        data[~np.isfinite(reference.elements.values_of(dtype)[data])] = 0
    return data


def _is_nan(items: Buffer, dtype: DType) -> Buffer:
    with np.errstate(invalid="ignore"):
        return np.isnan(reference.elements.values_of(dtype)[items] if dtype.is_narrow else items)


def _assert_same(ours: Buffer, theirs: Buffer, dtype: DType, context: object) -> None:
    """Asserts that the bytes are equal, except that a NaN may be any NaN."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), context
    if ours.tobytes() != theirs.tobytes():
        bits = f"u{ours.itemsize}"
        wrong = np.argwhere((ours.view(bits) != theirs.view(bits)) & ~(_is_nan(ours, dtype) & _is_nan(theirs, dtype)))
        at = tuple(wrong[0]) if len(wrong) else None
        assert at is None, f"{len(wrong)} differ, first {ours[at]} for {theirs[at]} at {at}: {context}"


def assert_same_parts(ours: Parts, theirs: Parts, desc: QuantDesc, context: object = None) -> None:
    """Asserts that the bytes are equal, padding included, except for NaN payloads and elements under a NaN scale."""
    scheme = desc.scheme
    np.testing.assert_array_equal(ours.tensor_scale, theirs.tensor_scale, strict=True, err_msg=str(context))
    _assert_same(ours.scales, theirs.scales, scheme.scale, ("scales", context))
    if not _is_nan(theirs.scales, scheme.scale).any():
        return _assert_same(ours.elements, theirs.elements, scheme.element, ("elements", context))

    open_blocks = _is_nan(_plain_scales(theirs, desc), scheme.scale)
    if scheme.signed_scales:
        open_blocks = np.logical_or.reduceat(open_blocks, range(0, open_blocks.shape[desc.axis], 2), desc.axis)
    index = np.ix_(*(np.arange(length) // side for length, side in zip(desc.shape, desc.block, strict=True)))
    masked = [np.where(open_blocks[index], np.uint8(0), _codes(parts.elements, desc)) for parts in (ours, theirs)]
    _assert_same(*masked, scheme.element, ("codes", context))


def _codes(elements: Buffer, desc: QuantDesc) -> Buffer:
    element = desc.scheme.element
    rows, columns = desc.shape[:0:-1] if desc.transposed else desc.shape[1:]
    data = untile(elements, desc.layout.elements, rows, element.row_bytes(columns, desc.packed))
    codes = reference.unpack(data, element.bits, columns) if desc.packed else data
    return codes.swapaxes(1, 2) if desc.transposed else codes


def _plain_scales(parts: Parts, desc: QuantDesc) -> Buffer:
    _, rows, columns = desc.scales_shape
    if desc.scales_transposed:
        return untile(parts.scales, desc.layout.scales, columns, rows).swapaxes(1, 2)
    return untile(parts.scales, desc.layout.scales, rows, columns)
