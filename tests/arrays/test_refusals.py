"""Bad input gets one of our errors, which names the operation and the value."""

import numpy as np
import pytest
import torch

import narrowfloat as nf

X = np.ones((4, 64), np.float32)
MX, NV, ROW = (nf.quantize(X, scheme) for scheme in ("mxfp4", "nvfp4", "fp8_row"))
BYTES = np.zeros((4, 2), np.uint8)

REFUSALS = [
    (lambda: nf.cast(X.astype(int), "e5m2"), TypeError, "cast: the input is int64; convert"),
    (lambda: nf.cast(X.astype(complex), "e5m2"), TypeError, "cast: the input is complex128"),
    (lambda: nf.cast("1.0", "e5m2"), TypeError, "cast: a str is not an array"),
    (lambda: nf.cast([[1], [2, 3]], "e5m2"), TypeError, "cast: the input is not an array of numbers"),
    (lambda: nf.cast([1, None], "e5m2"), TypeError, "cast: the input is not an array of numbers"),
    (lambda: nf.cast(np.ma.array(X), "e5m2"), TypeError, "mask would be lost"),
    (lambda: nf.cast(torch.ones(2, device="meta"), "e5m2"), TypeError, "on meta"),
    (lambda: nf.cast(MX, "e5m2"), TypeError, "dequantize it first"),
    (lambda: nf.cast(X, "float16"), ValueError, "cast: float16 is not a narrow dtype"),
    (lambda: nf.cast(X, "mxfp4"), ValueError, "cast: 'mxfp4' is a scheme"),
    (lambda: nf.cast(X, "e5m2", rounding="nearest"), ValueError, "cast: unknown rounding 'nearest'; did you mean"),
    (lambda: nf.cast(X, "e5m2", rounding="stochastic"), ValueError, "needs a seed"),
    (lambda: nf.cast(X, "e5m2", rounding="stochastic", seed=0.5), ValueError, "seed is 0.5"),
    (lambda: nf.cast(X, "e5m2", rounding="stochastic", seed=2**64), ValueError, "up to 64 bits"),
    (lambda: nf.cast(X, "e5m2", seed=1), ValueError, "a seed has no effect"),
    (lambda: nf.quantize(X, nf.float4_e2m1fn), TypeError, "use cast"),
    (lambda: nf.quantize(X, "mxfp4", axis=2), ValueError, r"quantize: axis is 2 but the shape is \(4, 64\)"),
    (lambda: nf.quantize(X, "mxfp4", scale_rule="amax"), ValueError, "mxfp4 has no scale rule 'amax'.*even, floor"),
    (lambda: nf.quantize(X, "mxfp4", scales=MX.scales, scale_rule="floor"), ValueError, "drop one"),
    (lambda: nf.quantize(X, "mxfp4", scales=MX.scales.T), ValueError, r"shape \(4, 2\), not \(2, 4\)"),
    (lambda: nf.quantize(X, "mxfp4", scales=BYTES), TypeError, "not uint8; wrap bit patterns"),
    (lambda: nf.quantize(X, "mxfp4", scales=np.full((4, 2), 3.0)), ValueError, "3.0 is not a float8_e8m0fnu"),
    (lambda: nf.quantize(X, "mxfp4", tensor_scale=1.0), ValueError, "mxfp4 has no tensor scale"),
    (lambda: nf.quantize(X, "nvfp4", scales=NV.scales), ValueError, "pass tensor_scale too"),
    (lambda: nf.quantize(X, "nvfp4", tensor_scale=0.0), ValueError, "positive, finite"),
    (lambda: nf.quantize(X, "nvfp4", tensor_scale=1e39), ValueError, "positive, finite"),
    (lambda: nf.quantize(X, "nvfp4", tensor_scale=X[:, 0]), ValueError, r"tensor_scale has shape \(4,\)"),
    (lambda: nf.quantize(X, "nvfp4", transform="haar"), ValueError, "unknown transform"),
    (lambda: nf.quantize(X, "mxfp4", layout="cutlass"), ValueError, "unknown layout 'cutlass'"),
    (lambda: nf.quantize(X, "fp8_group", layout="cublas"), ValueError, "fp8_group does not fit"),
    (lambda: nf.quantize(X[0], "mxfp4", layout="cublas"), ValueError, "is for matrices"),
    (lambda: nf.quantize_both(X[0], "mxfp4"), ValueError, r"quantize_both: shape \(64,\) has no columns"),
    (lambda: nf.tensor_scale([], "nvfp4"), ValueError, "no arrays"),
    (lambda: nf.dequantize(X), TypeError, "dequantize: the input is float32"),
    (lambda: nf.dequantize(MX, "e5m2"), ValueError, "dequantize: dtype is float8_e5m2"),
    (lambda: np.asarray(MX), TypeError, "use dequantize"),
    (lambda: nf.asarray(BYTES), TypeError, "uint8 is not a narrow dtype"),
    (lambda: nf.Array.from_codes([7, 16], "e2m1"), ValueError, "codes 0 to 15, not 16"),
    (lambda: nf.Array.from_codes(X, "e2m1"), TypeError, "for values, use cast"),
    (lambda: nf.Array.from_bytes(b"abc", "e2m1", (2, 4)), ValueError, "takes 4 bytes but the buffer has 3"),
    (lambda: nf.Array.from_bytes(b"abc", "e2m1", (-1, 6)), ValueError, "none negative"),
    (lambda: nf.Quantized(BYTES, MX.scales, "mxfp4"), TypeError, "are float4_e2m1fn, not uint8"),
    (lambda: nf.Quantized(MX.elements, NV.scales, "mxfp4"), TypeError, "are float8_e8m0fnu, not float8_e4m3fn"),
    (lambda: nf.Quantized(MX.elements, MX.scales, "mxfp4", axis=0), ValueError, r"\(1, 64\), not \(4, 2\)"),
    (lambda: nf.Quantized(NV.elements, NV.scales, "nvfp4"), ValueError, "needs a tensor_scale"),
    (
        lambda: nf.Quantized(MX.elements, MX.scales, "mxfp4", layout="cublas"),
        ValueError,
        "take 512 packed bytes, not 8",
    ),
    (
        lambda: nf.Quantized(MX.elements, MX.with_layout("cublas").scales, "mxfp4"),
        ValueError,
        "not in the plain layout",
    ),
    (lambda: nf.Quantized(X, MX.scales, "mxfp4"), TypeError, "not float32; for values, use quantize"),
    (lambda: nf.Array.from_bytes(None, "e2m1", (2,)), TypeError, "from_bytes: .*NoneType"),
    (lambda: nf.Array.from_codes(np.array(["1"]), "e2m1"), TypeError, "codes are integers"),
    (lambda: nf.quantize(X, "mxfp4", axis=np.arange(2)), ValueError, "axis is array"),
    (lambda: nf.quantize(X, "fp8_tensor", scales=1e-60), ValueError, "1e-60 is not a float32"),
    (lambda: nf.cast(torch.ones(2), "e2m1")["x"], IndexError, "cannot index shape"),
    (lambda: ROW.to("tpu"), ValueError, "unknown device 'tpu'"),
    (lambda: ROW.to("cuda:99"), RuntimeError, "no device 'cuda:99'"),
    (lambda: nf.cast(X, "e2m3").to_torch(), TypeError, "torch has no dtype"),
    (lambda: nf.cast([1, 2, 3], "e2m1").to_torch(), ValueError, "in pairs"),
]


@pytest.mark.parametrize(("call", "kind", "message"), REFUSALS, ids=[message for _, _, message in REFUSALS])
def test_refusal(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, nf.Error)


def test_an_unknown_back_end(monkeypatch):
    monkeypatch.setenv("NARROWFLOAT_BACKEND", "cuda")
    with pytest.raises(nf.Error, match="NARROWFLOAT_BACKEND: unknown back end 'cuda'"):
        nf.cast(X, "e5m2")
