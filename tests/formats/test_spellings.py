"""Names as people type them."""

import numpy as np
import pytest

import narrowfloat as nf
from narrowfloat.errors import check_choice


@pytest.mark.parametrize(
    ("name", "spellings"),
    [("bfloat16", "bf16 BF16 BFloat16"), ("float16", "fp16 FP16 half f16"), ("float32", "fp32 f32 float")],
)
def test_dtype_nicknames(name, spellings):
    assert {nf.dtype(each).name for each in spellings.split()} == {name}


def test_letter_case_and_hyphens_do_not_matter():
    assert nf.scheme("FP8-Row") == nf.fp8_row and nf.scheme(nf.nvfp4.composed_name.upper()) == nf.nvfp4
    choices = ["gguf", "compressed-tensors"]
    assert [check_choice("load", "dialect", each, choices) for each in ("GGUF", "compressed_tensors")] == choices
    x = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    upper, lower = (nf.dequantize(nf.quantize(x, "mxfp4", scale_rule=rule)) for rule in ("FLOOR", "floor"))
    assert np.array_equal(upper, lower)


@pytest.mark.parametrize(
    ("name", "schemes"),
    [
        ("fp8", "mxfp8, mxfp8_e5m2, fp8_tensor, fp8_row, fp8_group, fp8_block"),
        ("FP6", "mxfp6, mxfp6_e3m2"),
        ("fp4", "mxfp4, nvfp4, amxfp4"),
    ],
)
def test_a_width_lists_its_schemes(name, schemes):
    with pytest.raises(nf.Error, match=f"the {name.upper()} schemes are {schemes}$"):
        nf.scheme(name)


@pytest.mark.parametrize("name", ["nf4", "INT4", "int8", "awq", "gptq", "q4_k_m", "Q8_0", "iq4_xs", "w4a16", "4bit"])
def test_other_formats_are_not_taken_for_misspellings(name):
    with pytest.raises(nf.Error, match=f"{name.upper()} is another format"):
        nf.scheme(name)
