"""Changing schemes and dequantizing, in our own dialect, which holds them all."""

import json
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from small_checkpoints import DOWN, GATE, OUT, UP, K, Q, V, weights, write
from support import assert_same_bits, assert_same_values

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.pipeline import chunks

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((300, 200), np.float32)
EXPERTS = RANDOM.standard_normal((3, 140, 64), np.float32) * np.float32([1, 4, 16])[:, None, None]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK_SIZE", 4000)


@pytest.fixture
def convert(tmp_path):
    def run(tensors, to="narrowfloat", **options):
        nf.save(tmp_path / "a.safetensors", tensors)
        output = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        conversion = convert_checkpoint(tmp_path / "a.safetensors", to, output, **options)
        return nf.load(output), conversion

    return run


def test_whatever_can_be_saved_keeps_its_bits(convert):
    tensors = {
        "a.weight": nf.quantize(X, "nvfp4", layout="cublas"),
        "b.weight": nf.quantize(X, "fp8_row", axis=0, transform="hadamard"),
        "c": nf.quantize(EXPERTS, "nvfp4", tensor_scale=[1, 2, 3]),
        "d": nf.quantize(EXPERTS, "mxfp6", axis=0),
        "e": nf.quantize(X[0], "amxfp4"),
        "f": nf.quantize(X[:0], "fp8_block"),
        "g": nf.quantize(EXPERTS, "fp8_tensor", scales=np.ones((3, 1, 1), np.float32)),
        "h": nf.cast(X, "e5m2"),
        "i": nf.cast(X, "e2m1"),
    }
    loaded, conversion = convert(tensors | {"n": np.arange(3), "a.input_scale": np.float32(0.3)})
    assert not conversion.inexact and loaded["n"].tolist() == [0, 1, 2] and loaded["a.input_scale"] == np.float32(0.3)
    for name, value in tensors.items():
        assert_same_bits(loaded[name], value.with_layout("plain") if isinstance(value, nf.Quantized) else value)


@pytest.mark.parametrize("x", [X, EXPERTS], ids=["matrix", "experts"])
@pytest.mark.parametrize(
    ("source", "options", "target"),
    [
        ("mxfp4", {}, "nvfp4"),
        ("mxfp4", {"axis": -2}, "nvfp4"),
        ("mxfp4", {}, "mxfp8"),
        ("mxfp6", {}, "mxfp8"),
        ("mxfp8", {}, "e4m3fn/1x32/float32"),
        ("nvfp4", {}, "e2m1/1x16/float32"),
        ("e2m1/1x16/e4m3fn", {}, "nvfp4"),
        ("e2m1/16x16/e4m3fn/tensor", {}, "nvfp4"),
        ("fp8_tensor", {}, "fp8_block"),
        ("fp8_row", {}, "fp8_group"),
        ("fp8_block", {}, "fp8_group"),
        ("fp8_block", {"scale_rule": "rceil"}, "mxfp8"),
        ("e4m3fn/128x128/bfloat16", {}, "fp8_block"),
    ],
)
def test_changes_of_scheme_that_are_exact(convert, x, source, options, target):
    q = nf.quantize(x, source, **options)
    loaded, conversion = convert({"p.weight": q}, scheme=target)
    found = loaded["p.weight"]
    assert found.scheme == nf.scheme(target) and not conversion.inexact
    assert_same_values(nf.dequantize(found), nf.dequantize(q))
    assert found.elements.dtype != q.elements.dtype or found.elements.tobytes() == q.elements.tobytes()


def test_mxfp4_fits_nvfp4_over_eighteen_binades_whatever_the_scale_of_zeros(convert):
    x = np.zeros((19, 32), np.float32)
    x[:18] = 4 * 2.0 ** np.arange(-40, -22)[:, None]
    loaded, _ = convert({"p.weight": nf.quantize(x, "mxfp4")}, scheme="nvfp4")
    assert_same_values(nf.dequantize(loaded["p.weight"]), x)
    x[18, 31] = 4 * 2.0**-41
    with pytest.raises(nf.CheckpointError, match=r"'p\.weight' do not fit nvfp4.*requantize=True"):
        convert({"p.weight": nf.quantize(x, "mxfp4")}, scheme="nvfp4")
    _, conversion = convert({"p.weight": nf.quantize(x, "mxfp4")}, scheme="nvfp4", requantize=True)
    assert [tensor.inexact for tensor in conversion.inexact] == ["requantized"]


def test_fused_projections_get_one_tensor_scale(convert):
    tensors = {name: nf.quantize(values, "mxfp4") for name, values in weights().items() if "proj" in name}
    loaded, _ = convert(tensors, scheme="nvfp4")
    scales = [{float(loaded[name].tensor_scale) for name in group} for group in ([Q, K, V], [OUT], [GATE, UP], [DOWN])]
    assert [len(each) for each in scales] == [1] * 4 and len(set.union(*scales)) == 4


@pytest.mark.parametrize("x", [X, EXPERTS], ids=["matrix", "experts"])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("nvfp4", "mxfp4"),
        ("mxfp8", "nvfp4"),
        ("fp8_row", "fp8_tensor"),
        ("fp8_row", "fp8_block"),
        ("fp8_block", "mxfp8"),
        ("fp8_row", "e4m3fn/allx8/float32"),
        ("amxfp4", "mxfp4"),
    ],
)
def test_losing_precision_has_to_be_asked_for(convert, tmp_path, x, source, target):
    q = nf.quantize(x, source)
    with pytest.raises(nf.CheckpointError, match=r"'p\.weight'.*precision; pass requantize=True"):
        convert({"p.weight": q}, scheme=target)
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]
    rule = nf.scheme(target).default_rule
    loaded, conversion = convert({"p.weight": q}, scheme=target, requantize=True, scale_rule=rule)
    before = nf.dequantize(q).reshape(-1, *x.shape[-2:])
    after = np.stack([nf.dequantize(nf.quantize(matrix, target)) for matrix in before])
    assert_same_values(nf.dequantize(loaded["p.weight"]), after.reshape(x.shape))
    sqnr = 20 * np.log10(np.linalg.norm(before) / np.linalg.norm(after - before))
    assert conversion.inexact[0].sqnr == pytest.approx(sqnr, abs=0.01)


@pytest.mark.parametrize("to", ["bfloat16", "float16", "float32"])
def test_dequantizing(tmp_path, to):
    wide = {"model.layers.0.mlp.gate.bias": np.float32([1 + 2**-20])}
    config = {"model_type": "llama", "torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    source = write(tmp_path / "source", weights() | wide, config)
    quantize_checkpoint(source, "nvfp4", tmp_path / "q", dialect="narrowfloat")
    conversion = convert_checkpoint(tmp_path / "q", to, tmp_path / "out")
    quantized, plain = nf.load(tmp_path / "q"), nf.load(tmp_path / "out")
    assert plain.dialect == "plain" and (tmp_path / "out/tokenizer.json").exists()
    assert plain.config == json.loads(json.dumps(config).replace("bfloat16", to))
    assert_same_values(plain[Q], nf.dequantize(quantized[Q], to))
    assert_same_values(plain["model.norm.weight"], quantized["model.norm.weight"].astype(to))
    assert_same_values(plain["model.layers.0.mlp.gate.bias"], wide["model.layers.0.mlp.gate.bias"])
    assert Q in [tensor.name for tensor in conversion.inexact]


def test_what_float16_cannot_hold_is_refused(convert):
    with pytest.raises(nf.CheckpointError, match=r"'p\.weight' has values beyond float16"):
        convert({"p.weight": nf.quantize(X * 1e5, "mxfp8")}, "float16")


def test_stacked_experts_go_there_and_back(tmp_path):
    name = "model.layers.0.mlp.experts.down_proj"
    source = write(tmp_path / "source", {name: EXPERTS.astype(ml_dtypes.bfloat16)}, {"model_type": "gpt_oss"})
    quantize_checkpoint(source, "nvfp4", tmp_path / "q", dialect="narrowfloat", scale_rule="amax")
    q = nf.load(tmp_path / "q")[f"{name}.weight"]
    assert (q.shape, q.tensor_scale.shape) == ((3, 64, 140), (3,))
    assert_same_bits(q[2], nf.quantize(nf.load(source)[name][2].T, "nvfp4"))
    convert_checkpoint(tmp_path / "q", "float32", tmp_path / "out")
    assert_same_values(nf.load(tmp_path / "out")[name], nf.dequantize(q).swapaxes(1, 2))


def test_a_global_scale_is_rounded_once_and_only_when_its_convention_changes():
    values = RANDOM.uniform(1, 2, 300).astype(np.float32)
    assert (1 / (1 / values) != values).any() and GlobalScale(values, "divisor").to("divisor") is values
    for value, amax in zip(values, GlobalScale(values, "divisor").to("amax"), strict=True):
        assert abs(Fraction(float(amax)) - 2688 / Fraction(float(value))) <= Fraction(float(np.spacing(amax))) / 2
    assert 0 < GlobalScale(values).error("divisor") <= 2**-24
    assert GlobalScale(np.float32([2**-12])).error("divisor") == GlobalScale(values, "amax").error("amax") == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "e4m3fn"}, "unknown target"),
        ({"to": "float16", "scheme": "nvfp4"}, "has no use"),
        ({"scale_rule": "even"}, "pass requantize=True"),
        ({"dialect": "model-opt"}, "unknown dialect"),
        ({"executor": 4}, "pass a concurrent.futures.Executor"),
        ({"max_shard_bytes": 0}, "pass a positive number"),
    ],
)
def test_bad_arguments(convert, options, message):
    with pytest.raises(nf.Error, match=message):
        convert({"p.weight": nf.quantize(X, "mxfp4")}, **options)


def test_a_source_that_is_not_quantized_is_sent_to_quantize(convert):
    with pytest.raises(nf.CheckpointError, match="no quantized weight; quantize it"):
        convert({"p.weight": X})


def test_a_large_scale_on_a_block_of_zeros_does_not_count(convert):
    q = nf.quantize(np.float32([[0] * 32, [2**-30] * 32]), "mxfp4")
    scales = np.uint8([[127], q.scales.codes()[1]]).view(ml_dtypes.float8_e8m0fnu)
    loaded, _ = convert({"p.weight": nf.Quantized(q.elements, scales, "mxfp4")}, scheme="nvfp4")
    assert_same_values(nf.dequantize(loaded["p.weight"]), nf.dequantize(q))


@pytest.mark.parametrize("x", [X, EXPERTS], ids=["matrix", "experts"])
def test_nvfp4_goes_back_to_the_mxfp4_that_it_came_from(convert, x):
    q = nf.quantize(x * (np.arange(x.shape[-1]) >= 16).astype(np.float32), "mxfp4")
    there = convert({"p.weight": q}, scheme="nvfp4")[0]["p.weight"]
    codes = there.scales.codes()
    codes[..., 0] = 0x7E  # a block of zeros
    scales = codes.view(ml_dtypes.float8_e4m3fn)
    for value in (there, nf.Quantized(there.elements, scales, "nvfp4", tensor_scale=there.tensor_scale)):
        back, conversion = convert({"p.weight": value}, scheme="mxfp4")
        assert not conversion.inexact
        assert_same_bits(back["p.weight"], q)
    codes[..., 2] -= 8
    halved = nf.Quantized(there.elements, scales, "nvfp4", tensor_scale=there.tensor_scale)
    with pytest.raises(nf.CheckpointError, match="do not fit mxfp4"):
        convert({"p.weight": halved}, scheme="mxfp4")


@pytest.mark.parametrize("scale", ["p.weight_scale", "p.w_scale", "p.scales"])
@pytest.mark.parametrize("dialect", [None, "plain"])
def test_elements_are_never_dequantized_without_their_scales(tmp_path, scale, dialect):
    source = write(tmp_path / "a", {"p.weight": X.astype(ml_dtypes.float8_e4m3fn), scale: np.float32([2**-9])})
    with pytest.raises(nf.CheckpointError, match="is quantized"):
        convert_checkpoint(source, "bfloat16", tmp_path / "out", dialect=dialect)


@pytest.mark.parametrize("names", ["q_scale k_scale", "k_scale v_scale", "input_scale", "weight_scale", "q_proj_scale"])
def test_parameters_that_are_only_named_like_scales_are_kept(tmp_path, names):
    learnt = {f"b.{name}": X[0].astype(ml_dtypes.bfloat16) for name in names.split()}
    source = write(tmp_path / "a", weights() | learnt)
    assert nf.load(source).dialect == "plain"
    if names == "k_scale v_scale":  # whose shapes are no cache's
        assert nf.load(quantize_checkpoint(source, "mxfp4", tmp_path / "other").output).keys() >= learnt.keys()
    else:
        with pytest.raises(nf.CheckpointError, match=r"part of a quantized tensor; pass dialect='narrowfloat'"):
            quantize_checkpoint(source, "mxfp4", tmp_path / "other")
        assert not (tmp_path / "other").exists()
    quantize_checkpoint(source, "mxfp4", tmp_path / "q", dialect="narrowfloat")
    convert_checkpoint(tmp_path / "q", "bfloat16", tmp_path / "out")
    for name, values in learnt.items():
        assert_same_values(nf.load(tmp_path / "out")[name], values)


@pytest.mark.parametrize("scheme", ["mxfp4", "mxfp6", "nvfp4", "fp8_block", "fp8_row"])
@pytest.mark.parametrize("transform", [None, "hadamard"])
def test_a_transposed_matrix_is_dequantized_in_chunks(convert, scheme, transform):
    q = nf.quantize(X[:288, :192], scheme, transform=transform).T
    assert len(list(chunks.row_chunks(q))) > 1
    assert_same_values(convert({"p.weight": q}, "float32")[0]["p.weight"], nf.dequantize(q))
