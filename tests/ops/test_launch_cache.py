"""A repeated call skips its checks, so whatever they depend on must tell two calls apart."""

import itertools
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import narrowfloat as nf
from narrowfloat.backends import cpu, reference

X = 300 * np.random.default_rng(0).standard_normal((6, 6)) ** 5


def test_casts_that_differ_in_one_thing_each_get_their_own_result(monkeypatch):
    sources = [X, X.astype("f4"), X.astype(">f4"), X.astype(nf.bfloat16.numpy), X.clip(-9, 9).astype("f2")]
    sources += [X.T, X.reshape(4, 9), X[::2], X[:0], X[0, 0, ...]]
    dtypes = [dtype.numpy for dtype in nf.DTYPES.values()]  # NumPy gives several of these the same hash
    cases = list(itertools.product(sources, dtypes, ["nearest_even", "up"], [True, False], [True, False]))

    def results():
        for x, dtype, rounding, saturate, packed in cases:
            a = nf.cast(x, dtype, rounding=rounding, saturate=saturate, packed=packed)
            wide = [np.nan_to_num(nf.dequantize(b, out)).tolist() for b in (a, a.T) for out in ("float32", "float16")]
            yield repr(a), a.data.shape, wide

    ours = list(results())
    monkeypatch.setenv("NARROWFLOAT_BACKEND", "reference")
    assert ours == list(results())


@pytest.mark.parametrize("kernel", ["encode", "decode", "matmul"])
def test_a_setting_takes_effect_on_the_next_call(kernel, monkeypatch):
    a, q, x = nf.cast(X, "e2m1"), nf.quantize(torch.ones(4, 32), "mxfp4"), torch.ones(1, 32)
    calls = {"encode": (nf.cast, X, "e2m1"), "decode": (nf.dequantize, a), "matmul": (nf.linear, x, q)}
    function, *arguments = calls[kernel]
    function(*arguments)
    with monkeypatch.context() as patch, pytest.raises(nf.InvalidValueError, match="NARROWFLOAT_THREADS"):
        patch.setenv("NARROWFLOAT_THREADS", "none")
        function(*arguments)
    monkeypatch.setenv("NARROWFLOAT_BACKEND", "reference")
    with mock.patch.object(reference, kernel, wraps=getattr(reference, kernel)) as spy:
        function(*arguments)
    spy.assert_called_once()


def test_a_forced_target_takes_effect_on_the_next_call():
    with mock.patch.object(cpu._native, "encode") as encode:
        for target in cpu.targets():
            with cpu.use_target(target):
                nf.cast(X, "e2m1")
    assert len({id(call.args[0]) for call in encode.call_args_list}) == len(cpu.targets())


def test_arguments_that_cannot_be_keys_are_named():
    with pytest.raises(nf.InvalidTypeError, match="cast: a list is not a dtype"):
        nf.cast(X, ["e2m1"])
    with pytest.raises(nf.InvalidTypeError, match="dequantize: a list is not a dtype"):
        nf.dequantize(nf.cast(X, "e2m1"), ["float32"])


@pytest.mark.parametrize(
    "expression",
    [
        "nf.dequantize(q, 'bfloat16')",
        "nf.dequantize(q[:0], 'bfloat16')",
        "nf.linear(x, q, out_dtype='bfloat16')",
        "nf.quantize(x, nf.Scheme(element='e4m3fn', block=(1, 32), scale='bfloat16')).scales",
    ],
)
def test_ml_dtypes_is_imported_only_for_an_array_of_its_own(expression):
    script = f"""
import sys, numpy as np, narrowfloat as nf
x = np.ones((4, 32), np.float32)
q = nf.quantize(x, "nvfp4")
nf.linear(x, q), nf.dequantize(q), nf.dequantize(nf.cast(x, "e4m3fn"))
assert not {{"ml_dtypes", "torch", "jax", "rich", "huggingface_hub"}} & set(sys.modules)
assert ({expression}).dtype.name == "bfloat16"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
