"""What only the CPU back end has: threads, the floating-point environment, its settings and its binding."""

import ctypes
import os
import platform
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from cpu_cases import random_check

import narrowfloat as nf
from narrowfloat.backends import cpu, reference
from narrowfloat.backends.cpu import _native, descriptions, machine
from narrowfloat.backends.interface import Parts, QuantTask, Rounding
from narrowfloat.ops.geometry import make_desc

linux_only = pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")

PRELUDE = """
import os, pathlib, threading
import numpy as np
import narrowfloat as nf

x = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)

def quantized(x=x):
    return nf.quantize(x, "nvfp4").elements.tobytes()

def n_workers():
    return sum(path.read_text() == "narrowfloat\\n" for path in pathlib.Path("/proc/self/task").glob("*/comm"))
"""


def run_python(script, threads="4"):
    """Runs a script in a separate process, which must exit cleanly and silently."""
    environment = os.environ | {"NARROWFLOAT_THREADS": threads, "NARROWFLOAT_BACKEND": "cpu"}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(script)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


@linux_only
def test_workers_start_for_large_inputs_only_and_then_stay():
    run_python("""
        quantized(x[:64])
        assert n_workers() == 0
        for _ in range(3):
            quantized()
            assert n_workers() == 3
    """)


@linux_only
def test_the_affinity_mask_sizes_the_pool():
    script = """
        allowed = sorted(os.sched_getaffinity(0))[:2]
        for n in range(1, len(allowed) + 1):
            os.sched_setaffinity(0, allowed[:n])
            quantized()
            assert n_workers() == n - 1
            assert f", {n} thread" in nf.backends.load("cpu").describe()
    """
    run_python(script, threads="")


@linux_only
def test_a_forked_child_gets_workers_of_its_own_even_while_the_parent_is_busy():
    run_python("""
        expected, done = quantized(), threading.Event()

        def keep_busy():
            while not done.is_set():
                quantized()

        threading.Thread(target=keep_busy).start()
        try:
            for _ in range(20):
                if (child := os.fork()) == 0:
                    os._exit(0 if quantized() == expected and n_workers() == 3 else 1)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
    """)


def test_exit_while_daemon_threads_are_in_calls():
    run_python("""
        import time

        def forever():
            while True:
                quantized()
                started.set()

        class SlowToFinalize:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)  # so that the calls end, and ask for the GIL, during shutdown

        os.slow = SlowToFinalize()
        started = threading.Event()
        for _ in range(3):
            threading.Thread(target=forever, daemon=True).start()
        started.wait()
    """)


def test_many_calling_threads(monkeypatch):
    monkeypatch.setenv("NARROWFLOAT_THREADS", "3")
    checks = [random_check(seed, 400_000) for seed in range(30_000, 30_016)]
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(lambda check: check(), checks * 8))


def test_the_gil_is_released():
    """With switching turned off, this thread can only run again inside the other's calls, which do nothing else."""
    x, out, seen = np.ones((512, 512), np.float32), np.empty(1, np.float32), threading.Event()
    descs = [descriptions.quant_desc(make_desc(nf.nvfp4, x.shape, -1))]
    arguments = machine.current(), x, _native.ValueType.float32, descs, out
    interrupted = []

    def call_until_seen():
        for _ in range(50_000):
            _native.tensor_scales(*arguments)
            if seen.is_set():
                return interrupted.append(True)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=call_until_seen)
    sys.setswitchinterval(1000)
    try:
        thread.start()
        seen.set()
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert interrupted


@pytest.mark.skipif((platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"), reason="sets glibc's fenv_t")
@pytest.mark.parametrize("mxcsr", [0x9FC0, 0x3F80, 0x5F80, 0x7F80], ids=["flush to zero", "down", "up", "toward zero"])
def test_the_callers_floating_point_modes_are_ignored_and_kept(mxcsr, monkeypatch):
    libm, saved, seen = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()

    def in_other_modes(function):
        def call(*arguments):
            libm.fegetenv(saved)
            libm.fesetenv((ctypes.c_uint32 * 8)(*saved[:7], mxcsr))
            try:
                function(*arguments)
                libm.fegetenv(seen)
            finally:
                libm.fesetenv(saved)
            assert seen[7] == mxcsr

        return call

    for name in ("encode", "decode", "tensor_scales", "quantize", "dequantize"):
        monkeypatch.setattr(_native, name, in_other_modes(getattr(_native, name)))
    for seed in range(300):
        random_check(seed)()


def test_workers_do_not_inherit_flush_to_zero_from_torch():
    run_python("""
        import torch

        tiny = x * np.float32(2.0**-130)
        torch.set_flush_denormal(True)
        codes = nf.quantize(tiny, "mxfp8").elements.tobytes()
        torch.set_flush_denormal(False)
        os.environ["NARROWFLOAT_BACKEND"] = "reference"
        assert codes == nf.quantize(tiny, "mxfp8").elements.tobytes()
    """)


def test_choosing_a_target(monkeypatch):
    monkeypatch.delenv("NARROWFLOAT_CPU_TARGET", raising=False)
    assert cpu.targets()[0] == "baseline"
    assert cpu.describe().startswith(f"{cpu.targets()[-1]},")
    monkeypatch.setenv("NARROWFLOAT_CPU_TARGET", "baseline")
    with cpu.use_target(cpu.targets()[-1]):
        assert cpu.describe().startswith(f"{cpu.targets()[-1]},")
    assert cpu.describe().startswith("baseline,")
    with pytest.raises(nf.InvalidValueError, match="no target 'mmx'; choose from baseline"), cpu.use_target("mmx"):
        pass


@pytest.mark.parametrize(
    ("variable", "value"),
    [("NARROWFLOAT_CPU_TARGET", "sse9"), *(("NARROWFLOAT_THREADS", n) for n in ("0", "-1", "two", "1.5", "99999"))],
)
def test_bad_settings_are_named(variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(nf.InvalidValueError, match=f"{variable}.*'{value}'"):
        cpu.pack(np.zeros((1, 2), np.uint8), 4)


X = np.ones((1, 4, 32), np.float32)
DESC = make_desc(nf.nvfp4, X.shape, -1)
PARTS = reference.quantize(X, [QuantTask(DESC)])[0]
BYTES, T = np.zeros((4, 8), np.uint8), np.ones(1, np.float32)


def encode_into(out):
    element, how = descriptions.dtype(nf.float8_e5m2), descriptions.rounding(Rounding())
    _native.encode(machine.current(), X, _native.ValueType.float32, element, 4, 32, True, how, True, out)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cpu.quantize(X[:, :3], [QuantTask(DESC, tensor_scale=T)]), "values has 384 bytes, but .* needs 512"),
        (lambda: cpu.tensor_scale(X[:, :3], DESC), "values has 384 bytes"),
        (lambda: cpu.quantize(X, [QuantTask(DESC, scales=BYTES, tensor_scale=T)]), "given scales has 32 bytes"),
        (lambda: cpu.quantize(X, [QuantTask(DESC, tensor_scale=np.ones(2, np.float32))]), "tensor scales has 8 bytes"),
        (lambda: cpu.quantize(X, [QuantTask(DESC, tensor_scale=T)] * 3), "there must be one or two"),
        (lambda: cpu.quantize(X, []), "there must be one or two"),
        (lambda: cpu.quantize(X, [QuantTask(DESC), QuantTask(replace(DESC, shape=(1, 8, 16)))]), "different shapes"),
        (lambda: cpu.quantize(X, [QuantTask(DESC), QuantTask(make_desc(nf.mxfp4, X.shape, -2))]), "same scheme"),
        (lambda: cpu.dequantize(Parts(BYTES, PARTS.scales, T), DESC, nf.float32), "elements has 32 bytes"),
        (lambda: cpu.dequantize(Parts(PARTS.elements, BYTES, T), DESC, nf.float32), "scales has 32 bytes"),
        (lambda: cpu.dequantize(PARTS, replace(DESC, transposed=True), nf.float32), "only row-major"),
        (lambda: cpu.decode(BYTES, nf.float4_e2m1fn, 17, True, nf.float32), "elements has 32 bytes"),
        (lambda: cpu.decode(BYTES, nf.float16, 4, True, nf.float32), "4, 6 or 8 bits"),
        (lambda: cpu.unpack(BYTES, 6, 12), "packed rows has 32 bytes"),
        (lambda: cpu.pack(BYTES, 5), "4, 6 or 8 bits"),
        (lambda: cpu.pack(BYTES[:0], 4), "empty"),
        (lambda: cpu.pack(BYTES.T, 4), "contiguous"),
        (lambda: _native.repack(machine.current(), BYTES, 1 << 40, 1 << 40, 4, True, BYTES), "too large"),
        (lambda: encode_into(bytearray(127)), "elements has 127 bytes"),
        (lambda: encode_into(np.frombuffer(bytes(128), np.uint8)), "read-only"),
    ],
)
def test_the_binding_refuses_buffers_that_do_not_fit(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", [np.int32, np.dtype(np.float32).newbyteorder()])
def test_values_of_another_dtype_are_refused(dtype):
    with pytest.raises(nf.InvalidTypeError, match="native byte order"):
        cpu.encode(X[0].astype(dtype), nf.float8_e5m2, Rounding(), True, True)


@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 9), (1031, 2053)])
def test_copy_into_keeps_every_byte_and_stays_within_its_output(target, dtype, shape):
    expected = np.random.default_rng(0).integers(0, 256, np.empty(shape, dtype).nbytes, np.uint8)
    source = expected.view(dtype).reshape(shape)
    for each in (source, source.copy(order="F")):
        padded = np.full(expected.size + 128, 0xA5, np.uint8)
        with cpu.use_target(target):
            cpu.copy_into(padded[64:-64].view(dtype).reshape(shape), each)
        assert np.array_equal(padded, np.pad(expected, 64, constant_values=0xA5))
