"""Every target of this machine against the reference."""

import ctypes
import mmap

import numpy as np
import pytest
from cpu_cases import assert_same_parts, dirty_outputs, on_every_target, random_check  # noqa: F401
from cpu_gemm_cases import check_of, random_gemm

from narrowfloat.backends import cpu, reference
from narrowfloat.backends.interface import QuantTask, Rounding
from narrowfloat.formats import dtypes
from narrowfloat.formats.layouts import LAYOUTS, parse_layout
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.geometry import make_desc


@pytest.fixture
def step(pytestconfig):
    """Between the seeds that are tried."""
    return 1 if pytestconfig.getoption("all_cases", False) else 2


@pytest.mark.parametrize("first", range(0, 4000, 500))
def test_random_calls(first, step):
    for seed in range(first, first + 500, step):
        on_every_target(random_check(seed))


@pytest.mark.parametrize("first", range(10_000, 10_060, 20))
def test_large_random_calls_on_any_number_of_threads(first, step, monkeypatch):
    for seed in range(first, first + 20, step):
        check = random_check(seed, 500_000)
        for n_threads in (1, 2, 7):
            monkeypatch.setenv("NARROWFLOAT_THREADS", str(n_threads))
            on_every_target(check)


@pytest.mark.parametrize(
    ("block", "shape"),
    [
        ((1, None), (1, 3, 32768)),  # the longest row that is one band
        ((1, None), (1, 3, 32769)),
        ((None, None), (3, 300, 500)),
        ((128, 256), (1, 260, 520)),  # the largest cell
        ((127, 129), (2, 260, 520)),
        ((1, 1), (1, 40, 5000)),
        ((1, 3), (1, 1, 200_000)),
    ],
)
@pytest.mark.parametrize("rule", ["even", "search"])
def test_blocks_at_the_limits_of_a_band(block, shape, rule):
    scheme = Scheme(element="float4_e2m1fn", block=block, scale="float8_e8m0fnu")
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(shape) * 2.0 ** rng.uniform(-2, 2, (*shape[:-1], 1))).astype(np.float32)
    tasks = [QuantTask(make_desc(scheme, shape, axis, rule, transposed=axis == -2)) for axis in (-1, -2)]
    expected = reference.quantize(x, tasks)

    def check():
        for ours in (cpu.quantize(x, tasks), [cpu.quantize(x, [task])[0] for task in tasks]):
            for task, parts, theirs in zip(tasks, ours, expected, strict=True):
                assert_same_parts(parts, theirs, task.desc)

    on_every_target(check)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("second_tensor_scale", [1, 2])
def test_both_axes_of_square_blocks(layout, second_tensor_scale):
    """They share their codes, unless something else sets them apart."""
    scheme = Scheme(element="float4_e2m1fn", block=(16, 16), scale="float8_e4m3fn", tensor_scaled=True)
    x = np.random.default_rng(0).standard_normal((2, 530, 301), np.float32)
    tasks = []
    for axis, t in ((-1, 1), (-2, second_tensor_scale)):
        tilings = parse_layout("test", layout, scheme, x.ndim, axis)
        desc = make_desc(scheme, x.shape, axis, transposed=axis == -2, layout=tilings)
        tasks.append(QuantTask(desc, tensor_scale=np.float32([t])))
    expected = reference.quantize(x, tasks)

    def check():
        for task, ours, theirs in zip(tasks, cpu.quantize(x, tasks), expected, strict=True):
            assert_same_parts(ours, theirs, task.desc)

    on_every_target(check)


def test_noise_never_rounds_a_float64_beyond_float32_back_into_range():
    x = np.full((1, 1 << 20), 2.0**128)
    arguments = dtypes.float8_e8m0fnu, Rounding("stochastic", 1), False, True
    on_every_target(lambda: np.testing.assert_array_equal(cpu.encode(x, *arguments), 0xFF))


@pytest.mark.parametrize("at_end", [True, False])
def test_buffers_beside_unmapped_pages(at_end, monkeypatch):
    """Inputs are read-only, as in a mapped checkpoint. One byte too far would end the process."""
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def fenced(shape, dtype, content=None):
        n_bytes = int(np.prod(shape)) * dtype.itemsize
        inner = n_bytes + -n_bytes % mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
        array = np.ndarray(shape, dtype, pages, mmap.PAGESIZE + (inner - n_bytes if at_end else 0))
        if content is not None:
            array[...] = content
            array.flags.writeable = False
        access = mmap.PROT_READ | (mmap.PROT_WRITE if content is None else 0)
        assert (
            protect(pages.ctypes.data, pages.size, 0) == protect(pages.ctypes.data + mmap.PAGESIZE, inner, access) == 0
        )
        return array

    def place(x):
        return fenced(x.shape, x.dtype, x)

    monkeypatch.setattr(cpu, "_empty", fenced)
    for seed in range(20_000, 20_600):
        on_every_target(random_check(seed, place=place))
    for seed in range(20_000, 20_300):
        on_every_target(check_of(random_gemm(seed, 5000, place)))
