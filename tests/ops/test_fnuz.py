from dataclasses import replace

import numpy as np
import pytest
from support import assert_same_bits, awkward, codes, host, values

import narrowfloat as nf


def test_the_bits_stay_and_the_scale_doubles(backend):
    elements = nf.Array.from_codes(backend.put(np.uint8([[0x80, 0x38, 0x7E, 0x7F]])), "e4m3fn")
    moved = nf.to_fnuz(nf.Quantized(elements, backend.put([[3]]), "fp8_row"))
    assert codes(moved.elements).tolist() == [[0x00, 0x38, 0x7E, 0x80]]
    assert host(moved.scales).tolist() == [[6]]
    assert moved.scheme == replace(nf.fp8_row, element=nf.hardware("gfx942").e4m3)


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        (nf.fp8_block, "plain"),
        (replace(nf.fp8_row, scale="bfloat16"), "plain"),
        (replace(nf.nvfp4, element="e4m3fn"), "cublas"),
        (nf.mxfp8, "aiter"),
        (nf.mxfp8_e5m2, "plain"),
    ],
    ids=str,
)
def test_no_value_changes_either_way(backend, scheme, layout):
    q = nf.quantize_both(backend.put(awkward((40, 64), finite=True)), scheme, layout=layout)[1]
    moved = nf.to_fnuz(q)
    np.testing.assert_array_equal(values(moved), values(q))
    np.testing.assert_array_equal(values(nf.to_ocp(moved)), values(q))
    assert_same_bits(nf.to_fnuz(nf.to_ocp(moved)), moved)
    assert nf.to_fnuz(moved) is moved and nf.to_ocp(moved).scheme == scheme


def test_what_would_change_a_value_is_refused():
    native = nf.quantize([[1.0, 2.0]], replace(nf.fp8_row, element="e4m3fnuz"))
    with pytest.raises(ValueError, match="to_ocp: the element 240 has no code"):
        nf.to_ocp(native)
    with pytest.raises(ValueError, match="to_fnuz: the element inf has no code"):
        nf.to_fnuz(nf.Quantized(nf.Array.from_codes([0x7C], "e5m2"), nf.cast([1], "e8m0"), "mxfp8_e5m2"))
    with pytest.raises(ValueError, match=r"the scale 1\.7.*e\+38 times 2 does not fit"):
        nf.to_fnuz(nf.Quantized(nf.cast([1], "e4m3fn"), nf.Array.from_codes([254], "e8m0"), "mxfp8"))
    with pytest.raises(ValueError, match="does not fit"):
        nf.to_fnuz(nf.Quantized(nf.cast([1], "e4m3fn"), np.float32([3e38]), "fp8_row"))
    with pytest.raises(ValueError, match="float4_e2m1fn elements cannot be converted"):
        nf.to_fnuz(nf.quantize([1.0], "mxfp4"))
