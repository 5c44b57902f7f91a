"""Judges each output element against float64, with a bound derived from the arithmetic."""

import ml_dtypes
import numpy as np
from support import host, on_reference, values

import narrowfloat as nf

BF16 = ml_dtypes.bfloat16
U = 2.0**-24  # float32's rounding


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def narrow(x, spec, **options):
    """On the host, by the reference."""
    with on_reference():
        is_scheme = isinstance(spec, nf.Scheme) or spec in nf.SCHEMES
        return (nf.quantize if is_scheme else nf.cast)(x, spec, **options)


def weight(spec, *shape, **options):
    """Its blocks differ in size, so that a scale from the wrong block shows."""
    sizes = 2.0 ** np.random.default_rng(1).integers(-3, 3, (*shape[:-1], -(-shape[-1] // 16)))
    return narrow(normal(*shape, seed=1) * sizes.repeat(16, -1)[..., : shape[-1]].astype(np.float32), spec, **options)


def exact(operand):
    if not isinstance(operand, nf.Array | nf.Quantized):
        return host(operand).astype(np.float64)
    with on_reference():
        return values(operand.to("cpu"), "float64")


def place(backend, operand):
    return operand.to(backend.device) if isinstance(operand, nf.Array | nf.Quantized) else backend.put(operand)


@np.errstate(all="ignore")
def assert_product(found, a, b, bias=0.0, kernel=""):
    """`found` is `a @ b + bias` of float64 matrices.

    Summing K products in float32 errs by at most (K + 8) u of the sum of their magnitudes, the 8 being for scales and
    bias. Tensor cores truncate, which doubles u. FP8 ones keep 13 bits or more below the largest term of each 32
    they take, and a weight expanded to bfloat16 is rounded once. Then the result is rounded to its dtype.
    """
    found, expected = host(found), a @ b + bias
    assert found.shape == expected.shape
    relative = (a.shape[-1] + 8) * U * (2 if kernel.startswith(("Triton", "CUDA", "cuBLAS")) else 1)
    relative += 2.0**-9 * ("FP8" in kernel) + 2.0**-8 * ("expanded" in kernel and found.dtype == BF16)
    info = ml_dtypes.finfo(found.dtype)
    bound = relative * (np.abs(a) @ np.abs(b) + np.abs(bias)) + a.shape[-1] * 2.0**-126
    bound += (np.abs(expected) + bound) * float(info.eps) / 2 + float(info.smallest_subnormal)
    wide = found.astype(np.float64)
    overflows = np.isinf(wide) & (np.sign(wide) * expected + bound > float(info.max))
    right = np.where(np.isfinite(expected), (np.abs(wide - expected) <= bound) | overflows, ~np.isfinite(wide))
    assert right.all(), (
        f"{kernel}: at {np.argwhere(~right)[:3].tolist()}, {wide[~right][:3]} for {expected[~right][:3]}"
    )


def check_linear(backend, x, w, bias=None, **options):
    arguments = [place(backend, each) for each in (x, w, bias) if each is not None]
    kernel = nf.which_kernel(nf.linear, *arguments, **options)
    found = nf.linear(*arguments, **options)
    assert_product(found, exact(x), exact(w).T, 0.0 if bias is None else exact(bias), kernel)
    return found, kernel


def check_matmul(backend, a, b, **options):
    arguments = place(backend, a), place(backend, b)
    kernel = nf.which_kernel(nf.matmul, *arguments, **options)
    assert_product(nf.matmul(*arguments, **options), exact(a), exact(b), kernel=kernel)
    return kernel


def check_grouped(backend, x, w, offsets, bias=None, **options):
    arguments = [place(backend, each) for each in (x, w, offsets, bias) if each is not None]
    kernel = nf.which_kernel(nf.grouped_linear, *arguments, **options)
    found, a, b = host(nf.grouped_linear(*arguments, **options)), exact(x), exact(w)
    for g in range(len(b)):
        rows = slice(offsets[g], offsets[g + 1])
        own_bias = 0.0 if bias is None else np.broadcast_to(exact(bias), b.shape[:2])[g]
        assert_product(found[rows], a[rows], b[g].T, own_bias, kernel)
    assert not found[: offsets[0]].any() and not found[offsets[-1] :].any()
    return kernel
