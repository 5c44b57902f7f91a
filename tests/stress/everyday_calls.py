"""Calls of the public functions whose results must not depend on the process that makes them.

Subnormal numbers are in their inputs, scales and results. The inputs are made from bits, and importing this file does
no arithmetic and loads no framework, so whatever differs is narrowfloat's doing.
"""

import hashlib
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import narrowfloat as nf


def floats(shape, lowest, highest):
    """float32 whose rows have exponent fields from `lowest` to `highest`. Field 0 is subnormal."""
    bits = np.random.default_rng(0).integers(0, 1 << 32, shape, np.uint32) & np.uint32(0x807FFFFF)
    fields = np.resize(np.arange(lowest, highest + 1, dtype=np.uint32), shape[0])
    return (bits | fields[:, None] << 23).view(np.float32)


TINY, USUAL, HUGE = floats((16, 128), 0, 15), floats((16, 128), 120, 127), floats((16, 128), 230, 237)
SOURCES = [TINY, (TINY.view(np.uint32) >> 16).astype(np.uint16).view(ml_dtypes.bfloat16), USUAL]
SUBNORMAL = np.uint32([1 << 20]).view(np.float32).reshape(())  # 2^-129


def casts():
    for x in (*SOURCES, np.uint64([1, 1 << 51, 896 << 52]).view(np.float64)):
        for dtype in ("e8m0", "e4m3fn", "e2m1"):
            array = nf.cast(x, dtype, rounding="up", saturate=False)
            yield from (array, nf.dequantize(array), nf.dequantize(array, "float64"), str(array))


def quantizations():
    for x in SOURCES:
        for scheme in (nf.mxfp8, nf.mxfp4, nf.nvfp4, nf.fp8_row, nf.amxfp4, nf.scheme("e4m3fn/1x32/bfloat16")):
            for q in nf.quantize_both(x, scheme, scale_rule=scheme.rules[-1], transform="hadamard"):
                yield from (q, nf.dequantize(q), nf.dequantize(q, "bfloat16"), str(q))
    yield nf.tensor_scale([TINY, TINY[:1]], "nvfp4")


def empty_tensors():
    for scheme in ("e4m3fn/1xall/e8m0", "e4m3fn/1xall/bfloat16", "fp8_row", "nvfp4"):
        yield nf.quantize(TINY[:, :0], scheme)


def given_scales():
    yield nf.quantize(
        TINY, "mxfp8", scales=[[float.fromhex("0x1p-127")] * 4] * 16
    )  # `**` is inexact when rounding down
    yield nf.quantize(TINY, "fp8_tensor", scales=2.0**-129)
    yield nf.quantize(TINY, "e4m3fn/allxall/bfloat16", scales=SUBNORMAL)


def given_tensor_scales():
    yield nf.quantize(TINY, "nvfp4", tensor_scale=2.0**-129)
    yield nf.quantize(TINY, "nvfp4", tensor_scale=SUBNORMAL)


def constructors():
    q = nf.quantize(USUAL, "nvfp4")
    yield (built := nf.Quantized(q.elements, q.scales, "nvfp4", tensor_scale=2.0**-129))
    yield str(built)
    yield nf.Quantized(nf.cast(USUAL, "e4m3fn"), 2.0**-129, "fp8_tensor")


def flavours():
    for q in (nf.quantize(TINY, "mxfp8"), nf.quantize(TINY, "fp8_tensor", scales=SUBNORMAL)):
        yield from (nf.to_fnuz(q), nf.to_ocp(nf.to_fnuz(q)))


def products():
    for scheme in ("mxfp4", "nvfp4", "fp8_row"):
        tiny, huge = nf.quantize(TINY, scheme), nf.quantize(HUGE, scheme)
        yield from (nf.linear(HUGE, tiny), nf.linear(USUAL[:1], tiny, TINY[0, :16]), nf.matmul(TINY, huge.T))
        yield from (nf.linear(tiny, huge), nf.linear(tiny, HUGE), nf.linear(TINY, huge, activations="int8"))
        yield nf.grouped_linear(TINY, nf.quantize(HUGE.reshape(2, 8, 128), scheme), [0, 5, 16])


def files():
    with tempfile.TemporaryDirectory() as folder:
        nf.save(path := Path(folder, "a.safetensors"), {"q": nf.quantize(TINY, "mxfp8"), "x": SOURCES[1]})
        yield from (path.read_bytes(), *nf.load(path).values())


CALLS = [
    casts,
    quantizations,
    empty_tensors,
    given_scales,
    given_tensor_scales,
    constructors,
    flavours,
    products,
    files,
]


def as_bytes(value):
    if isinstance(value, nf.Quantized):
        return b"".join(map(as_bytes, (value.elements, value.scales, value.tensor_scale)))
    return value.tobytes() if hasattr(value, "tobytes") else repr(value).encode()


def digests(call):
    """One for each result; or the error, so that a comparison shows every call that went wrong."""
    try:
        return [hashlib.sha256(as_bytes(value)).hexdigest()[:8] for value in call()]
    except Exception as error:
        return repr(error)


def all_digests():
    return {call.__name__: digests(call) for call in CALLS}
