"""Seeded random GEMMs, each of which compares the CPU back end with float64."""

import itertools
import random
from dataclasses import replace

import numpy as np
from cpu_cases import ORDINARY, Check, Place, _bytes, _desc, _scales, _scheme, _tensor_scale

from narrowfloat.backends import cpu
from narrowfloat.backends.interface import Gemm, Operand, Parts
from narrowfloat.backends.reference.gemm import _as_float32
from narrowfloat.backends.tiling import tile
from narrowfloat.errors import InvalidValueError
from narrowfloat.formats.layouts import LAYOUTS, PLAIN, parse_layout
from narrowfloat.formats.schemes import SCHEMES, Scheme

HEIGHTS = [1, 1, 2, 3, 4, 5, 7, 12, 13, 16, 17, 32, 33, 47, 128, 129, 150]  # around every change of path or tile
FLOAT32_MAX = float(np.finfo(np.float32).max)


def random_gemm(seed: int, size: int = 30_000, place: Place = np.asarray) -> Gemm:
    """Returns a GEMM whose weight has up to about `size` elements in each matrix."""
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    m, groups = pick.choice(HEIGHTS), pick.choice([1, 1, 1, 2, 5])
    k = round(size ** pick.uniform(0.1, 0.9))
    k = pick.choice([k, k + -k % 32, k + -k % 256])
    n = pick.randint(1, max(1, min(size // k, 2000)))

    scheme = SCHEMES[pick.choice(["mxfp4", "nvfp4"])] if pick.random() < 0.3 else _scheme(pick)
    w = _narrow(pick, rng, scheme, (groups, n, k), place)
    if pick.random() < 0.25:
        x = _narrow(pick, rng, _scheme(pick), (1, m, k), place)
    else:
        values = rng.standard_normal((1, m, k))
        if pick.random() < 0.2:
            values.flat[rng.integers(0, values.size, 2)] = pick.choices([np.nan, np.inf, -np.inf, 1e-40, 0], k=2)
        x = Operand(Parts(place(values.astype(pick.choice(ORDINARY[:3]).numpy)), None, None), None)

    bias = offsets = None
    if pick.random() < 0.5:
        bias = place(rng.standard_normal((pick.choice([1, groups]), n)).astype(pick.choice(ORDINARY[:3]).numpy))
    if groups > 1 or pick.random() < 0.1:
        offsets = place(np.sort(rng.integers(0, m + 1, groups + 1)))
    return Gemm(x, w, pick.choice(ORDINARY[:1] * 3 + ORDINARY[1:3]), bias, offsets, int8=pick.random() < 0.4)


def _narrow(
    pick: random.Random, rng: np.random.Generator, scheme: Scheme, shape: tuple[int, int, int], place: Place
) -> Operand:
    transposed, axis = pick.random() < 0.3, pick.choice([-1, -1, -1, -2])
    shape = (shape[0], shape[2], shape[1]) if transposed else shape
    desc = replace(_desc(pick, scheme, shape, axis, scheme.default_rule), transform=None)
    elements = _bytes(pick, rng, desc.stored_elements_shape, scheme.element)
    scales, t = _scales(pick, rng, desc), _tensor_scale(pick, rng, desc)
    if not desc.packed:
        elements &= (1 << scheme.element.bits) - 1
    try:
        layout = parse_layout("test", pick.choice(["plain"] * 4 + [*LAYOUTS]), scheme, 3, axis)
    except InvalidValueError:
        layout = PLAIN
    desc = replace(desc, layout=PLAIN if axis == -2 and layout.elements else layout)
    scales = tile(scales.swapaxes(1, 2) if desc.scales_transposed else scales, desc.layout.scales)
    parts = Parts(place(tile(elements, desc.layout.elements)), place(scales), t if t is None else place(t))
    return Operand(parts, desc, transposed)


@np.errstate(all="ignore")
def check_of(gemm: Gemm) -> Check:
    """Returns a check that each element is within the bound of a float32 sum, with NaN and infinity in place."""
    x, w = (_as_float32(side).astype(np.float64) for side in (gemm.x, gemm.w))
    x, (m, k) = x[0], x.shape[1:]
    run_amax = np.maximum.reduceat(np.abs(x), np.arange(0, k, 16), axis=1).repeat(16, axis=1)[:, :k]
    exact, size, rounding = np.zeros((3, m, w.shape[1]))
    for g, (start, stop) in enumerate(itertools.pairwise((0, m) if gemm.offsets is None else gemm.offsets)):
        rows = slice(start, stop)
        bias = 0 if gemm.bias is None else gemm.bias[g % len(gemm.bias)].astype(np.float64)
        exact[rows] = np.einsum("mk,nk->mn", x[rows], w[g]) + bias  # BLAS may skip zeros, and so lose a NaN
        size[rows] = np.nan_to_num(np.abs(x[rows]), posinf=0) @ np.nan_to_num(np.abs(w[g].T), posinf=0) + np.abs(bias)
        rounding[rows] = np.nan_to_num(run_amax[rows], posinf=0) @ np.nan_to_num(np.abs(w[g].T), posinf=0) / 253.9
    overflowed = np.isinf(w).any(axis=(0, 2))  # a path that scales a run's sum never forms such a weight

    @np.errstate(all="ignore")
    def check() -> None:
        ours, name = cpu.matmul(gemm), cpu.kernel_name(gemm)
        if "bfloat16" in name:  # a weight that overflows goes to the kernel that float32 activations get
            name += ", or " + cpu.kernel_name(gemm._replace(x=Operand(Parts(x[None], None, None), None)))
        rounds, scales_runs = "int8" in name, "int8" in name or "scaling each" in name
        assert (ours.shape, ours.dtype) == (exact.shape, gemm.out.numpy)
        bound = (k + 8) * (2.0**-24 * size + 2.0**-149) + (rounding if rounds else 0)
        low, high = (np.float32(exact + side).astype(ours.dtype) for side in (-bound, bound))
        right = np.where(np.isnan(exact), np.isnan(ours), (low <= ours) & (ours <= high))
        right |= (size + bound > FLOAT32_MAX) & ~np.isfinite(ours) | scales_runs & overflowed
        at = tuple(np.argwhere(~right)[0]) if not right.all() else None
        assert at is None, f"{ours[at]} for {exact[at]} at {at}: {gemm.x.desc}, {gemm.w.desc}, {name}"

    return check
