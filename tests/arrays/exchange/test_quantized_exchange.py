"""A `Quantized` as parts, in other frameworks, and as torchao's tensors."""

import json

import jax
import numpy as np
import pytest
import torch
from handmade import Foreign, address
from support import assert_same_bits, assert_same_values

import narrowfloat as nf

X = np.random.default_rng(0).standard_normal((2, 100, 64), np.float32)
BFLOAT16_SCALES = nf.Scheme(element="e4m3fn", block=(1, 32), scale="bfloat16")
CASES = [(name, {}) for name in nf.SCHEMES] + [
    (BFLOAT16_SCALES, {}),
    ("nvfp4", {"layout": "cublas", "axis": -2, "tensor_scale": [0.5, 2.0]}),
    ("mxfp4", {"layout": "aiter", "transform": nf.Hadamard(3)}),
]


@pytest.mark.parametrize(("scheme", "options"), CASES, ids=str)
@pytest.mark.parametrize("raw", [False, True])
def test_parts_cross_by_dlpack_without_a_copy(scheme, options, raw):
    whole = nf.quantize(X, scheme, **options)
    for q in (whole, whole.T):
        parts, description = q.to_parts(raw=raw)
        crossed = {name: (torch.from_dlpack if raw else Foreign)(part) for name, part in parts.items()}
        back = nf.Quantized.from_parts(crossed, json.loads(json.dumps(description)))
        assert_same_values(nf.dequantize(back), nf.dequantize(q))
        assert (back.scheme, back.axis, back.layout) == (q.scheme, q.axis, q.layout)
        assert back.elements.framework == ("torch" if raw else "numpy")
        assert all(address(getattr(back, name)) == address(getattr(q, name)) for name in parts)


@pytest.mark.parametrize("layout", ["plain", "aiter"])
@pytest.mark.parametrize("method", ["to_numpy", "to_torch", "to_jax"])
def test_parts_come_back_in_the_form_that_a_framework_gave_them(method, layout):
    q = nf.quantize(X, "mxfp4", layout=layout).T
    parts, description = q.to_parts()
    theirs = {name: getattr(part, method)() for name, part in parts.items()}
    assert_same_values(nf.dequantize(nf.Quantized.from_parts(theirs, description)), nf.dequantize(q))


def test_parts_that_are_not_the_described_ones_are_refused():
    parts, description = nf.quantize(X, "fp8_group").to_parts()
    for wrong, reason in (
        ({"elements": parts["elements"]}, "the parts are"),
        (parts | {"bias": X}, "the parts are"),
        (parts | {"elements": parts["elements"].T}, "described as"),
        (parts | {"elements": nf.cast(X, "e5m2")}, "described as"),
        (parts | {"scales": parts["scales"].T}, "described as"),
        (parts | {"elements": np.zeros(3, np.uint8)}, "should fill"),
    ):
        with pytest.raises(nf.InvalidValueError, match=reason):
            nf.Quantized.from_parts(wrong, description)


def test_a_quantized_changes_framework_with_or_without_a_copy():
    q = nf.quantize(X, "nvfp4")
    for copy in (False, True):
        moved = q.to_torch(copy=copy).to_numpy(copy=False)
        assert_same_bits(moved, q)
        for name in ("elements", "scales", "tensor_scale"):
            assert (address(getattr(moved, name)) != address(getattr(q, name))) == copy
    rows = nf.quantize(jax.numpy.asarray(X[0]), "fp8_row").to_numpy()
    assert address(rows.to_jax(copy=False).scales) == address(rows.scales)
    with pytest.raises(nf.ExchangeError, match="jax cannot share the scales"):
        rows[1:].to_jax(copy=False)


def theirs(kind, shape, swizzled):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    x = torch.randn(shape, generator=torch.manual_seed(0)) * torch.logspace(-1, 1, shape[-1])
    if not kind.startswith("nvfp4"):
        return MXTensor.to_mx(x, getattr(torch, kind, kind), is_swizzled_scales=swizzled)
    tensor = NVFP4Tensor.to_nvfp4(x, is_swizzled_scales=swizzled)
    if kind != "nvfp4":
        tensor.per_tensor_scale = torch.tensor([[[0.3]], [[7.0]]]) if x.ndim == 3 else torch.tensor(0.3)
    return tensor


KINDS = ["float8_e4m3fn", "float8_e5m2", "fp6_e2m3", "fp6_e3m2", "float4_e2m1fn_x2", "nvfp4", "nvfp4 scaled"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("shape", [(130, 96), (2, 128, 64), (2, 100, 64)])
def test_torchao_tensors_cross_both_ways(kind, swizzled, shape):
    tensors = [tensor := theirs(kind, shape, swizzled)]
    if len(shape) == 2 or kind.startswith("nvfp4"):
        tensors.append(tensor.t() if len(shape) == 2 else tensor.transpose(1, 2))
    for tensor in tensors:
        expected, q = tensor.dequantize(torch.float32), nf.Quantized.from_torchao(tensor)
        back = q.to_torchao("float32")
        assert_same_values(nf.dequantize(q), expected)
        assert_same_values(back.dequantize(), expected)
        assert (type(back), back.shape, address(back.qdata)) == (type(tensor), tensor.shape, address(tensor.qdata))
        assert (address(back.scale) == address(tensor.scale)) == (not swizzled or shape != (2, 100, 64))


@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp6_e3m2", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("layout", ["plain", "cublas", "aiter"])
def test_torchao_decodes_what_we_quantize(scheme, layout):
    for x, axis in ((X, -1), (X[0, :96], -2)):
        q = nf.quantize(x, scheme, axis=axis, layout=layout)
        tensor = q.to_torchao()
        assert tensor.dtype == torch.bfloat16
        assert_same_values(tensor.dequantize(torch.float32), nf.dequantize(q))


@pytest.mark.parametrize(
    ("x", "scheme", "options", "reason"),
    [
        (X, "fp8_row", {}, "no tensor for fp8_row"),
        (X, "amxfp4", {}, "no tensor for amxfp4"),
        (X, "nvfp4", {"transform": "hadamard"}, "would not undo"),
        (X[..., :40], "mxfp4", {}, "whole blocks of 32"),
        (X[:, :64], "mxfp4", {"axis": -2}, "cannot block axis -2"),
        (X[0, 0], "nvfp4", {}, "two or three dimensions"),
        (X[0, :32, :1], "mxfp4", {"axis": -2}, "single column"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_torchao_would_misread_is_refused(x, scheme, options, reason):
    with pytest.raises(nf.InvalidValueError, match=reason):
        nf.quantize(x, scheme, **options).to_torchao()


def test_torchao_tensors_and_plain_ones_are_not_confused():
    with pytest.raises(nf.InvalidTypeError, match="from_torchao"):
        nf.dequantize(theirs("nvfp4", (2, 32), False))
    with pytest.raises(nf.InvalidTypeError, match="MXTensor"):
        nf.Quantized.from_torchao(torch.ones(2, 32))
