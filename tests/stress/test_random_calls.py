"""Seeded random calls of the public functions. Each back end must give what the reference gives for a plain copy.

NARROWFLOAT_TEST_SEEDS=START:STOP runs those seeds in place of the first few. A failure names its seed.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
from gemm_checks import BF16, assert_product, exact
from random_arguments import ELEMENTS, Draw
from support import SOURCES, Backend, assert_same_bits, assert_same_values, codes, host, on_reference

import narrowfloat as nf
from narrowfloat.arrays import frameworks


def check_cast(draw):
    x, dtype = draw.repeating(draw.values(draw.shape())), draw.choice(list(nf.DTYPES.values()))
    options = {"saturate": draw.chance(0.5), "packed": draw.chance(0.7), **draw.rounding()}
    draw.note(dtype=dtype, **options)
    sources = [draw.lay_out(x), draw.backend.put(np.flip(x).copy()), draw.backend.put(x.copy())]  # the last is a repeat
    for source, found in [(source, nf.cast(source, dtype, **options)) for source in sources]:
        with on_reference():
            expected = nf.cast(host(source).copy(), dtype, **options)
        assert found.framework == frameworks.name_of(source)
        assert_same_bits(found, expected)


def check_quantize(draw):
    x = draw.repeating(draw.values(draw.shape()))
    options, given = draw.quantizing(x.shape), {}
    with on_reference():
        if draw.chance(0.15):
            other = nf.quantize(draw.values(x.shape), **options | {"layout": "plain"})
            options |= {"scale_rule": None, "scales": other.scales, "tensor_scale": other.tensor_scale}
            given["scales"] = draw.lay_out_narrow(other.scales)
        expected = nf.quantize(x.copy(), **options)
    laid_out = draw.lay_out(x)
    found = nf.quantize(laid_out, **options | given)
    assert found.elements.framework == frameworks.name_of(laid_out)
    assert_same_bits(found, expected)


def check_quantize_both(draw):
    x = draw.repeating(draw.values(draw.shape(least_rank=2)))
    options, store_transposed = draw.quantizing(x.shape, axes=[-2]), draw.chance(0.5)
    del options["axis"]
    draw.note(store_transposed=store_transposed)
    with on_reference():
        expected = nf.quantize(x.copy(), **options | {"transform": None}), nf.quantize(x.copy(), axis=-2, **options)
    found = nf.quantize_both(draw.lay_out(x), store_transposed=store_transposed, **options)
    for side, wanted in zip(found, expected, strict=True):
        assert_same_bits(side, wanted)


def any_narrow(draw):
    """By the reference. Some hold codes that no quantization would give."""
    x = draw.values(draw.shape())
    with on_reference():
        if draw.chance(0.3):
            return any_codes(draw, draw.choice(list(nf.DTYPES.values())), x.shape)
        options = draw.quantizing(x.shape)
        q = nf.quantize(x, **options | {"layout": "plain"})
        if draw.chance(0.3):
            q = replace(q, elements=any_codes(draw, q.scheme.element, q.shape))
            q = replace(q, scales=any_codes(draw, q.scheme.scale, q.scales.shape)) if q.scheme.scale.is_narrow else q
        return q.with_layout(options["layout"])


def any_codes(draw, dtype, shape):
    transposed, packed = len(shape) > 1 and draw.chance(0.3), draw.chance(0.7)
    draw.note(codes=dtype, transposed=transposed, packed=packed)
    bits = draw.numpy().integers(0, 1 << dtype.bits, shape, np.uint8)
    array = nf.Array.from_codes(bits.swapaxes(-1, -2) if transposed else bits, dtype, packed=packed)
    return array.T if transposed else array


def check_dequantize(draw):
    value, out = any_narrow(draw), draw.choice(SOURCES)
    draw.note(out=out.__name__)
    with on_reference():
        expected = nf.dequantize(value, out)
    for each in (draw.lay_out_narrow(value), *[value.to(draw.backend.device)] * 2):
        assert_same_values(nf.dequantize(each, out), expected)


def check_views(draw):
    """A chain of views has the values that NumPy selects. A `Quantized` may refuse a step."""
    value = any_narrow(draw)
    with on_reference():
        expected = nf.dequantize(value)
    value = draw.lay_out_narrow(value)
    for _ in range(draw.randint(1, 3)):
        step, is_array = draw.choice(["index", "index", "T", "storage"]), isinstance(value, nf.Array)
        draw.note(step=step)
        if step == "index":
            index = draw.index(value.shape)
            try:
                value, expected = value[index], expected[(*index, ...)]
            except nf.InvalidIndexError:
                assert not is_array
        elif step == "T" and value.ndim > 1 and (is_array or value.axis >= -2 or value.scheme.block[0] == 1):
            value, expected = value.T, expected.swapaxes(-1, -2)
        elif is_array:
            value = value.unpack() if value.packed else value.pack()
        else:
            value = value.with_layout(draw.layout(value.scheme, value.ndim, value.axis))
    assert_same_values(nf.dequantize(value), expected)
    elements = value if isinstance(value, nf.Array) else value.elements
    if not elements.tiling:
        again = nf.Array.from_bytes(elements.tobytes(), elements.dtype, elements.shape, elements.packed)
        np.testing.assert_array_equal(codes(again.to(draw.backend.device)), codes(elements))


def narrow_operand(draw, shape):
    x = draw.numpy().standard_normal(shape) * 2.0 ** draw.numpy().integers(-3, 3, (*shape[:-1], 1))
    turned = len(shape) > 1 and draw.chance(0.3)
    x = x.swapaxes(-1, -2) if turned else x
    draw.note(turned=turned)
    with on_reference():
        if draw.chance(0.15):
            value = nf.cast(x, dtype := draw.choice(ELEMENTS), packed=(packed := draw.chance(0.7)))
            draw.note(dtype=dtype, packed=packed)
        else:
            value = nf.quantize(x, **draw.quantizing(x.shape, [-1, -1, -2][: len(shape) + 1]) | {"transform": None})
    return value.T if turned else value


def check_product(draw):
    """Against float64, within the bound of the kernel that runs."""
    product = draw.choice([nf.linear, nf.linear, nf.matmul, nf.grouped_linear])
    m, n, k, groups = draw.choice([1, 1, 2, 5, 16, 17, 40, 130]), draw.length(), draw.length(), draw.randint(1, 4)
    n = n if max(m, n) * k <= 4 * draw.most_elements else draw.randint(1, 20)
    x_shape, w_shape = (m, k), (groups, n, k)
    if product is not nf.grouped_linear:
        x_shape = draw.choice([(m, k)] * 4 + [(k,), (groups, m, k), (0, k)])
        w_shape = (n, k) if product is nf.linear else draw.choice([(k, n), (k, n), (groups, k, n), (1, k, n)])
    floats = [np.float32, np.float16, BF16]
    source, out = draw.choice(floats), draw.choice([None, None, *floats])
    draw.note(product=product.__name__, x=x_shape, w=w_shape, source=source.__name__, out=out)

    w = narrow_operand(draw, w_shape)
    if draw.chance(0.2):
        x = narrow_operand(draw, x_shape)
        arguments = [draw.lay_out_narrow(x), draw.lay_out_narrow(w)]
    else:
        x = draw.repeating(draw.numpy().standard_normal(x_shape).astype(source))
        arguments = [draw.lay_out(x), draw.lay_out_narrow(w)]
    if product is nf.grouped_linear:
        offsets = np.sort(draw.numpy().integers(0, m + 1, groups + 1)).astype(draw.choice([np.int32, np.int64]))
        arguments.append(draw.lay_out(offsets, draw.framework(np.float64)))
    bias = np.zeros(n)
    if product is not nf.matmul and draw.chance(0.5):
        bias = draw.numpy().standard_normal(draw.choice([w_shape[:-1], (n,)])).astype(draw.choice(floats))
        arguments.append(draw.lay_out(bias))

    kernel = nf.which_kernel(product, *arguments, out_dtype=out)
    earlier = host(product(*arguments, out_dtype=out))
    found = host(product(*arguments, out_dtype=out))  # a repeated call may take a shortcut
    assert_same_values(found, earlier)
    assert found.dtype == (out or (source if isinstance(x, np.ndarray) else np.float32))
    a, b, bias = exact(x), exact(w), exact(bias)
    if product is nf.matmul:
        return assert_product(found, a, b, kernel=kernel)
    if product is nf.linear:
        return assert_product(found, a, b.T, bias, kernel)
    for g, own_bias in enumerate(np.broadcast_to(bias, (groups, n))):
        rows = slice(offsets[g], offsets[g + 1])
        assert_product(found[rows], a[rows], b[g].T, own_bias, kernel)
    assert not found[: offsets[0]].any() and not found[offsets[-1] :].any()


CHECKS = [check_cast, check_quantize, check_quantize_both, check_dequantize, check_views, check_product]
every_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))


def run(check, backend, seeds):
    """Reports every seed that fails, with what it drew."""
    if chosen := os.environ.get("NARROWFLOAT_TEST_SEEDS"):
        seeds = range(*map(int, chosen.split(":")))
    errors = []
    for seed in seeds:
        draw = Draw(f"{check.__name__} {seed}", backend)
        try:
            check(draw)
        except Exception as error:
            error.add_note(f"NARROWFLOAT_TEST_SEEDS={seed}:{seed + 1} drew {', '.join(draw.notes)}")
            errors.append(error)
    if errors:
        raise ExceptionGroup(f"{len(errors)} of {len(seeds)} seeds", errors)


@every_check
def test_random_calls(fast, check, pytestconfig):
    n_seeds = 2 if fast.name == "gpu" else 10
    run(check, fast, range(n_seeds * (20 if pytestconfig.getoption("all_cases") and fast.device == "cpu" else 1)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("check", "seed"),  # a quantizer can take half a minute to compile
    [
        (check, seed)
        for check in CHECKS
        for seed in range(2, 8 if check in (check_quantize, check_quantize_both) else 20)
    ],
)
def test_random_calls_on_a_gpu(check, seed):
    """Each compiles kernels of its own, so each is a test that another worker can take."""
    run(check, Backend("gpu", "cuda"), [seed])
