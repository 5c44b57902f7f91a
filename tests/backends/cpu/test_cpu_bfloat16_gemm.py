"""The bfloat16 GEMM against float64: with emulated instructions, and with the processor's own where it has them."""

import contextlib
import os
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from cpu_cases import dirty_outputs  # noqa: F401
from cpu_gemm_cases import check_of, random_gemm
from cpu_replay import SOURCES, replaying

import narrowfloat as nf
from narrowfloat.backends import cpu
from narrowfloat.backends.interface import Gemm, Operand, Parts, QuantTask
from narrowfloat.backends.reference.gemm import _as_float32
from narrowfloat.formats import dtypes
from narrowfloat.ops.geometry import make_desc

KERNELS = {"avx512_bf16": "bfloat16 panels", "amx": "bfloat16 tiles"}
SCHEMES = ["nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8_row", "fp8_block"]
BFLOAT16 = dtypes.bfloat16.numpy


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    """Builds replay.cpp with emulated_bfloat16.cpp, which has only the GEMM."""
    if not shutil.which("c++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs c++")
    here, program = Path(__file__).parent, tmp_path_factory.mktemp("emulator") / "replay"
    sources = [here / "emulated_bfloat16.cpp", here / "replay.cpp", SOURCES / "ops.cpp", SOURCES / "pool.cpp"]
    options = ["-std=c++17", "-O1", "-ffp-contract=off", "-pthread", f"-I{SOURCES}", "-DNF_TARGET=baseline"]
    subprocess.run(["c++", *options, *sources, "-o", program], check=True)
    return program


@pytest.fixture(params=[(target, kind) for kind in ("emulated", "real") for target in KERNELS], ids="-".join)
def on_target(request, monkeypatch):
    """Returns a context manager in which GEMMs run on the target, and which gives its kernel's name."""
    target, kind = request.param
    if kind == "real" and target not in cpu.targets():
        pytest.skip(f"this machine has no target {target}")

    @contextlib.contextmanager
    def enter(n_threads=3):
        monkeypatch.setenv("NARROWFLOAT_THREADS", str(n_threads))
        with (
            cpu.use_target(target)
            if kind == "real"
            else replaying([request.getfixturevalue("emulator")], target, n_threads)
        ):
            yield KERNELS[target]

    return enter


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def activations(x):
    return Operand(Parts(x.astype(BFLOAT16)[None], None, None), None)


def gemm_of(x, w, scheme, **fields):
    """Returns the GEMM of `x` in bfloat16 with `w` [groups, N, K] quantized under `scheme`."""
    desc = make_desc(nf.scheme(scheme), w.shape, -1)
    return Gemm(activations(x), Operand(cpu.quantize(w, [QuantTask(desc)])[0], desc), dtypes.float32, **fields)


def in_float32(gemm):
    """The same values of x in float32 go to the float32 kernels."""
    return gemm._replace(x=Operand(Parts(_as_float32(gemm.x), None, None), None))


def falls_back(gemm):
    """The kernels sum in different orders, so equal bits throughout show that the same one ran."""
    return cpu.matmul(gemm).tobytes() == cpu.matmul(in_float32(gemm)).tobytes()


def test_random_gemms(on_target):
    gemms = [random_gemm(seed, 6000) for seed in range(400)]
    gemms = [gemm._replace(x=activations(normal(*gemm.x.shape[1:]))) for gemm in gemms]
    with on_target() as kernel:
        gemms = [gemm for gemm in gemms if kernel in cpu.kernel_name(gemm)]
        assert len(gemms) > 40
        for gemm in gemms:
            check_of(gemm)()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_edge_of_a_tile_a_slice_and_a_block(on_target, scheme):
    pick = random.Random(scheme)
    shapes = [(13, 530, 96), (17, 17, 1056), (33, 47, 601), (273, 33, 544), (16, 64, 1024), (48, 1, 1), (14, 35, 32)]
    gemms = [
        gemm_of(normal(m, k), normal(1, n, k) * np.exp2(normal(n, 1)), scheme, bias=normal(1, n))._replace(
            out=pick.choice([dtypes.float32, dtypes.float32, dtypes.bfloat16, dtypes.float16])
        )
        for m, n, k in shapes
    ]
    with on_target() as kernel:
        for gemm in gemms:
            assert kernel in cpu.kernel_name(gemm)
            check_of(gemm)()


@pytest.mark.parametrize("scheme", ["mxfp4", "fp8_block"])
@pytest.mark.parametrize("outlier", [1, 2.0**70])
def test_the_bits_do_not_depend_on_the_threads(on_target, scheme, outlier):
    """The groups take both kinds of kernel, and the outlier is beyond the range of one."""
    w = normal(3, 500, 160)
    w[2, 300] *= outlier
    gemm = gemm_of(normal(300, 160), w, scheme, offsets=np.int64([2, 3, 280, 299]), bias=normal(3, 500))
    results = set()
    for n_threads in (1, 7):
        with on_target(n_threads):
            results.add(cpu.matmul(gemm).tobytes())
    assert len(results) == 1
    with on_target():
        check_of(gemm)()


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8_row"])
def test_the_ends_of_the_range_lose_nothing(on_target, scheme):
    """Each pair of exponents has a result that is a normal float32, so the bound has no floor to hide under."""
    exponents = [(-130, 30), (-100, -20), (-60, -38), (-60, -62), (60, -134), (59, 38), (120, -20), (-40, 120)]
    x, w = np.abs(normal(13, 64)).clip(1, 1.9), normal(1, 9, 64)
    gemms = [gemm_of(np.ldexp(x, of_x), np.ldexp(w, of_w), scheme) for of_x, of_w in exponents]
    with on_target():
        for gemm in gemms:
            check_of(gemm)()


@pytest.mark.parametrize(
    "element", ["float4_e2m1fn", "float6_e3m2fn", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]
)
def test_a_lone_code_under_any_scale_is_what_dequantize_gives(on_target, element):
    """One call for each scale keeps a weight that is out of range from hiding the others."""
    bits = dtypes.DTYPES[element].bits
    desc = make_desc(nf.Scheme(element=element, block=(1, 32), scale="float8_e8m0fnu"), (1, 1, 32), -1)
    cases = []
    for scale in [*range(0, 255, 6), 255]:
        for code in (1, (1 << bits) - 6):
            codes = np.uint8([np.arange(32) == scale % 32]) * np.uint8(code)
            parts = Parts((cpu.pack(codes, bits) if bits < 8 else codes)[None], np.uint8([[[scale]]]), None)
            cases.append((Operand(parts, desc), cpu.dequantize(parts, desc, dtypes.float32).sum()))
    with on_target():
        for w, value in cases:
            np.testing.assert_array_equal(cpu.matmul(Gemm(activations(np.ones((13, 32))), w, dtypes.float32)), value)


@pytest.mark.parametrize("scale", ["float32", "float8_e8m0fnu"])
@pytest.mark.parametrize("element", [name for name, dtype in dtypes.DTYPES.items() if dtype.signed and dtype.bits == 8])
def test_every_8_bit_code_is_what_dequantize_gives(on_target, element, scale):
    """Each row of the weight is one code and 31 zeros."""
    desc = make_desc(nf.Scheme(element=element, block=(1, 32), scale=scale), (1, 256, 32), -1)
    codes = np.zeros((1, 256, 32), np.uint8)
    codes[0, np.arange(256), np.arange(256) % 31] = np.arange(256)
    parts = Parts(codes, np.full((1, 256, 1), np.float32(0.3) if scale == "float32" else np.uint8(120)), None)
    values = cpu.dequantize(parts, desc, dtypes.float32)[0].sum(axis=1)
    with on_target():
        ours = cpu.matmul(Gemm(activations(np.ones((13, 32))), Operand(parts, desc), dtypes.float32))
    np.testing.assert_array_equal(ours[-1], values)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_zeros_stay_on_the_fast_path_and_nan_and_infinity_leave_it(on_target, scheme):
    x, w = normal(20, 256) * np.exp2(4 * normal(256)), normal(1, 140, 256)
    x[3], w[0, 128:] = 0, 0
    ordinary, unusual = gemm_of(x, w, scheme), []
    for value in (np.nan, np.inf, 1e-40):
        x[19, 255] = value
        unusual.append(ordinary._replace(x=activations(x)))
    w[0, 5, 7] = np.nan
    nan_weight = gemm_of(normal(20, 256), w, scheme)
    with on_target():
        assert not falls_back(ordinary)
        assert all(falls_back(gemm) for gemm in unusual)
        for gemm in (ordinary, *unusual, nan_weight):
            check_of(gemm)()


def test_float32_takes_over_if_the_system_refuses_the_tile_registers(emulator, monkeypatch):
    gemm = gemm_of(normal(20, 256), normal(1, 40, 256), "nvfp4")
    monkeypatch.setenv("REFUSE_TILE_REGISTERS", "1")
    with replaying([emulator], "amx", 1):
        assert cpu.kernel_name(gemm) == "float32 panels"
        assert falls_back(gemm)
