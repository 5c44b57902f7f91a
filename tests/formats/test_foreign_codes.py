"""Every cell of `nf.FOREIGN_CODES`, the empty ones too, against the project that it speaks for."""

import json
import re
from dataclasses import astuple, fields

import onnx
import pytest
import safetensors
import safetensors.torch
import torch
import tvm_ffi
from test_docs import table

import narrowfloat as nf

DTYPES = [*nf.DTYPES.values(), nf.dtype("bfloat16"), nf.dtype("float16"), nf.dtype("float32"), nf.dtype("float64")]
TORCH_DTYPES = {
    dtype: getattr(torch, name) for dtype in DTYPES for name in (dtype.name, f"{dtype.name}_x2") if hasattr(torch, name)
}


def column(field):
    """The cells that are not None."""
    return {dtype: code for dtype in DTYPES if (code := getattr(nf.FOREIGN_CODES[dtype], field)) is not None}


def test_dlpack():
    theirs = {dtype: tvm_ffi.dtype(dtype.name) for dtype in DTYPES}
    assert {dtype: (code, dtype.bits) for dtype, code in column("dlpack").items()} == {
        dtype: (each.type_code, each.bits) for dtype, each in theirs.items()
    }


def test_torch():
    assert {dtype: getattr(torch, name) for dtype, name in column("torch").items()} == TORCH_DTYPES
    assert column("torch_number") == {
        dtype: torch.ops.prim.dtype(torch.empty(1, dtype=each)) for dtype, each in TORCH_DTYPES.items()
    }


def test_onnx():
    theirs = {
        onnx.helper.tensor_dtype_to_np_dtype(number).name: number for number in onnx.helper.get_all_tensor_dtypes()
    }
    assert column("onnx") == {dtype: theirs[dtype.name] for dtype in DTYPES if dtype.name in theirs}


def test_safetensors():
    theirs = {
        dtype: safetensors.deserialize(safetensors.torch.save({"x": torch.empty(1, dtype=each)}))[0][1]["dtype"]
        for dtype, each in TORCH_DTYPES.items()
    }
    # The package lists its dtypes only when it refuses one. Those that torch lacks spell out their fields.
    header = json.dumps({"x": {"dtype": "?", "shape": [0], "data_offsets": [0, 0]}}).encode()
    with pytest.raises(safetensors.SafetensorError) as refusal:
        safetensors.deserialize(len(header).to_bytes(8, "little") + header)
    for name in set(re.findall(r"`(B?F\d\w*)`", str(refusal.value))) - set(theirs.values()):
        (dtype,) = [d for d in DTYPES if name == f"F{d.bits}_E{d.exponent_bits}M{d.mantissa_bits}"]
        theirs[dtype] = name
    assert column("safetensors") == theirs


def test_both_numberings_of_executorch():
    from executorch.exir import scalar_type
    from executorch.exir.serde import schema

    by_name = {dtype.name.replace("_", "").upper(): dtype for dtype in DTYPES}
    by_name |= {"HALF": nf.dtype("float16"), "FLOAT": nf.dtype("float32"), "DOUBLE": nf.dtype("float64")}
    for field, enum in (("executorch", scalar_type.ScalarType), ("executorch_serde", schema.ScalarType)):
        floats = [each for each in enum if re.match("B?FLOAT|HALF|DOUBLE", each.name)]
        assert column(field) == {by_name[each.name]: each.value for each in floats}


def test_the_table_in_the_manual():
    names = [field.name for field in fields(nf.FOREIGN_CODES[nf.float8_e5m2])]
    assert table("reference/formats.md", "dtype", *names) == [
        [dtype.name, *("none" if code is None else str(code) for code in astuple(codes))]
        for dtype, codes in nf.FOREIGN_CODES.items()
    ]
