"""`quantize --dialect narrowfloat`."""

import numpy as np
import pytest
from small_checkpoints import DOWN, OUT, weights, write
from support import assert_same_bits, assert_same_values

import narrowfloat as nf
from narrowfloat.checkpoints import quantize_checkpoint


@pytest.mark.parametrize("scheme", [*nf.SCHEMES, "e4m3fnuz/4x48/bfloat16", "e3m4/1x16/float16/signed"])
def test_every_scheme_even_on_ragged_shapes(tmp_path, scheme):
    tensors = weights() | {DOWN: weights()[DOWN][:, :201].copy()}
    source, rule = write(tmp_path / "source", tensors), nf.scheme(scheme).default_rule
    quantize_checkpoint(source, scheme, tmp_path / "out", dialect="narrowfloat", scale_rule=rule, max_shard_bytes=9999)
    loaded = nf.load(tmp_path / "out")
    assert loaded.dialect == "narrowfloat" and loaded.keys() == tensors.keys() and len(loaded.source.files) > 2
    for name in (OUT, DOWN):
        assert_same_bits(loaded[name], nf.quantize(tensors[name], scheme))
    assert_same_values(loaded["model.norm.weight"], tensors["model.norm.weight"])
    with pytest.raises(nf.CheckpointError, match="already quantized"):
        quantize_checkpoint(tmp_path / "out", scheme, tmp_path / "twice", dialect="narrowfloat")


@pytest.mark.parametrize(("scheme", "scales_shape"), [("fp8_row", (1, 64)), ("nvfp4", (2, 64))])
def test_conv1d_is_blocked_along_its_input(tmp_path, scheme, scales_shape):
    name, weight = "h.0.attn.c_attn.weight", np.random.default_rng(0).standard_normal((32, 64), np.float32)
    source = write(tmp_path / "source", {name: weight}, {"model_type": "gpt2"})
    report = quantize_checkpoint(source, scheme, tmp_path / "out", dialect="narrowfloat", scale_rule="amax")
    q = nf.load(tmp_path / "out")[name]
    assert (q.shape, q.axis, q.scales.shape) == ((32, 64), -2, scales_shape)
    assert_same_values(nf.dequantize(q), nf.dequantize(nf.quantize(weight, scheme, axis=0)))
    assert report.sqnr == pytest.approx(
        20 * np.log10(np.linalg.norm(weight) / np.linalg.norm(nf.dequantize(q) - weight))
    )
