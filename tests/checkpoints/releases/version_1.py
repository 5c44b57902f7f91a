"""What data/version-1.safetensors holds. That file is never rewritten: every release must read it as it is.

Its bytes follow from arithmetic on indices and from no rounding, so the values expected of it are computed here
without the library.
"""

import ml_dtypes
import numpy as np

# name: (element, block, scale, has a tensor scale, has a scale for each sign)
SCHEMES = {
    "mxfp8": ("float8_e4m3fn", (1, 32), "float8_e8m0fnu", False, False),
    "mxfp8_e5m2": ("float8_e5m2", (1, 32), "float8_e8m0fnu", False, False),
    "mxfp6": ("float6_e2m3fn", (1, 32), "float8_e8m0fnu", False, False),
    "mxfp6_e3m2": ("float6_e3m2fn", (1, 32), "float8_e8m0fnu", False, False),
    "mxfp4": ("float4_e2m1fn", (1, 32), "float8_e8m0fnu", False, False),
    "nvfp4": ("float4_e2m1fn", (1, 16), "float8_e4m3fn", True, False),
    "fp8_tensor": ("float8_e4m3fn", (None, None), "float32", False, False),
    "fp8_row": ("float8_e4m3fn", (1, None), "float32", False, False),
    "fp8_group": ("float8_e4m3fn", (1, 128), "float32", False, False),
    "fp8_block": ("float8_e4m3fn", (128, 128), "float32", False, False),
    "amxfp4": ("float4_e2m1fn", (1, 32), "float8_e5m2", False, True),
    "float8_e4m3fnuz/2x8/bfloat16": ("float8_e4m3fnuz", (2, 8), "bfloat16", False, False),
    "float4_e2m1fn/16x16/float8_e4m3fn/tensor": ("float4_e2m1fn", (16, 16), "float8_e4m3fn", True, False),
}
DTYPES = [f"float8_{name}" for name in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]
DTYPES += ["float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
ORDINARY = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "complex64"]
ORDINARY += ["bfloat16", "float16", "float32", "float64"]
LAYOUTS = [("mxfp4", "cublas"), ("mxfp4", "aiter"), ("mxfp8", "aiter_scales"), (list(SCHEMES)[-1], "cublas")]
SHAPE = (3, 131)
TENSOR_SCALE = 0.375
HADAMARD_SEED = 2**64 - 1


def codes(dtype, shape):
    return (np.arange(np.prod(shape, dtype=int)) * 7 % 2 ** ml_dtypes.finfo(dtype).bits).astype("uint8").reshape(shape)


def parts(scheme):
    """The elements and the scales, as ml_dtypes arrays."""
    element, block, scale, _, signed = SCHEMES[scheme]
    rows, columns = (-(-length // (side or length)) for length, side in zip(SHAPE, block, strict=True))
    scales = 2.0 ** (np.arange(rows * columns * (1 + signed)) % 5 - 3).reshape(rows, -1)
    return codes(element, SHAPE).view(element), scales.astype(scale)


def values(scheme):
    _, block, _, has_tensor_scale, signed = SCHEMES[scheme]
    elements, scales = (part.astype(np.float32) for part in parts(scheme))
    row, column = (index // (side or 1000) for index, side in zip(np.indices(SHAPE), block, strict=True))
    column = 2 * column + np.signbit(elements) if signed else column
    return elements * scales[row, column] * np.float32(TENSOR_SCALE if has_tensor_scale else 1)


def tensors():
    """What was saved."""
    import narrowfloat as nf

    result = {f"ordinary/{dtype}": np.arange(6).reshape(2, 3).astype(dtype) for dtype in ORDINARY}
    for dtype in DTYPES:
        result[f"even/{dtype}"] = nf.Array.from_codes(codes(dtype, (2, 128)), dtype)
        result[f"odd/{dtype}"] = nf.Array.from_codes(codes(dtype, (3, 5)), dtype)
    for name, (*_, has_tensor_scale, _) in SCHEMES.items():
        q = nf.Quantized(*parts(name), name, tensor_scale=TENSOR_SCALE if has_tensor_scale else None)
        result[f"rows/{name}"] = q
        result[f"columns/{name}"] = q.T
    for name, layout in LAYOUTS:
        result[f"{layout}/{name}"] = result[f"rows/{name}"].with_layout(layout)
    result["hadamard"] = nf.Quantized(*parts("mxfp4"), "mxfp4", transform=nf.Hadamard(HADAMARD_SEED))
    elements, scales = parts("nvfp4")
    result["experts"] = nf.Quantized(np.stack([elements] * 2), np.stack([scales] * 2), "nvfp4", tensor_scale=[1, 4])
    return result
