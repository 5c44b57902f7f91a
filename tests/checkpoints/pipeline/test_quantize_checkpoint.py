"""The pipeline: what it writes, what it reports and what it leaves behind."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from small_checkpoints import CONFIG, DOWN, GATE, OUT, SCHEMES, UP, K, Q, V, stored, weights, write

import narrowfloat as nf
from narrowfloat.checkpoints import global_scales, quantize_checkpoint


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "source", n_shards=3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def decode_nvfp4(tensors, name):
    packed = np.frombuffer(tensors[f"{name}_packed"][2], np.uint8)
    elements = np.stack([packed & 15, packed >> 4], -1).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    scales = np.frombuffer(tensors[f"{name}_scale"][2], ml_dtypes.float8_e4m3fn).astype(np.float64)
    divisor = np.frombuffer(tensors[f"{name}_global_scale"][2], np.float32)
    return (elements.reshape(-1, 16) * scales[:, None] / divisor).ravel()


def test_the_output_and_its_report(source, out):
    calls = []
    before = {path: path.read_bytes() for path in source.iterdir()}
    report = quantize_checkpoint(source, "nvfp4", out, progress=lambda *call: calls.append(call))
    tensors = stored(out)
    assert listing(out) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert listing(out.parent) == ["out", "source"]
    assert {path: path.read_bytes() for path in source.iterdir()} == before
    assert json.loads((out / "config.json").read_text()).items() > CONFIG.items()
    assert (report.scheme, report.scale_rule, report.notes) == (nf.nvfp4, "search", ())
    assert report.output_bytes == sum(len(data) for _, _, data in tensors.values())
    assert report.source_bytes == sum(array.nbytes for array in weights().values())
    assert calls == sorted(calls) and calls[0][0] == 0 and calls[-1] == (report.source_bytes,) * 2
    for tensor in report.tensors:
        if not tensor.quantized:
            assert tensors[tensor.name] == stored(source)[tensor.name]


@pytest.mark.parametrize("magnitude", [1e-28, 1, 1e30])
def test_sqnr_is_that_of_the_bytes_written(tmp_path, out, magnitude):
    values = np.random.default_rng(0).normal(0, magnitude, (4099, 272)).astype(np.float32)  # several chunks
    report = quantize_checkpoint(write(tmp_path / "source", {Q: values}), "nvfp4", out, scale_rule="amax")
    exact = values.astype(np.float64).ravel()
    errors = decode_nvfp4(stored(out), Q) - exact
    assert report.sqnr == pytest.approx(10 * np.log10((exact @ exact) / (errors @ errors)), abs=1e-3)
    assert not report.tensors[0].sampled


def test_a_large_matrix_is_sampled_for_its_sqnr_but_not_for_nan(tmp_path, out):
    values = np.random.default_rng(0).standard_normal((5000, 1024), np.float32)
    (tensor,) = quantize_checkpoint(write(tmp_path / "source", {Q: values}), "nvfp4", out, scale_rule="amax").tensors
    errors = decode_nvfp4(stored(out), Q) - values.ravel()
    assert tensor.sampled
    assert (tensor.signal, tensor.noise) == pytest.approx((values.size, errors @ errors), rel=0.01)
    values[600, 0] = np.nan  # in the second chunk, which is passed over
    with pytest.raises(nf.CheckpointError, match="NaN"):
        quantize_checkpoint(write(tmp_path / "damaged", {Q: values}), "nvfp4", tmp_path / "other", scale_rule="amax")


@pytest.mark.parametrize("rule", nf.nvfp4.rules)
def test_fused_projections_share_a_tensor_scale_that_a_reader_recovers(source, out, rule):
    quantize_checkpoint(source, "nvfp4", out, scale_rule=rule)
    tensors, values = stored(out), weights()
    for group in ([Q, K, V], [OUT], [GATE, UP], [DOWN]):
        (divisor,) = {np.frombuffer(tensors[f"{name}_global_scale"][2], np.float32)[0] for name in group}
        amax = max(float(np.abs(values[name]).max()) for name in group)
        assert divisor == pytest.approx((1536 if rule == "four_over_six" else 2688) / amax, rel=1e-6)
        for name in group:
            again = nf.quantize(values[name], "nvfp4", scale_rule=rule, tensor_scale=np.float32(1) / divisor)
            assert again.elements.tobytes() == tensors[f"{name}_packed"][2]
            assert again.scales.tobytes() == tensors[f"{name}_scale"][2]


def test_every_storable_tensor_scale_survives_two_inversions():
    binade = np.arange(127 << 23, 128 << 23, dtype=np.uint32).view(np.float32)
    stored = global_scales.storable(binade, "divisor")
    scales = stored.to("multiplier")
    assert np.array_equal(1 / stored.values, scales) and np.array_equal(1 / (1 / scales), scales)
    assert np.abs(scales - binade).max() <= 2**-23


def test_a_large_output_is_sharded_with_each_weight_beside_its_scales(source, out, tmp_path):
    quantize_checkpoint(source, "nvfp4", out, max_shard_bytes=30_000)
    quantize_checkpoint(source, "nvfp4", tmp_path / "whole")
    assert stored(out) == stored(tmp_path / "whole")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    files = index["weight_map"]
    assert files.keys() == stored(out).keys()
    assert index["metadata"]["total_size"] == sum(len(data) for _, _, data in stored(out).values())
    assert len(set(files.values())) > 2 and set(files.values()) == {path.name for path in out.glob("*.safetensors")}
    assert all(files[f"{name}_packed"] == files[f"{name}_scale"] for name in (Q, K, V, OUT, GATE, UP, DOWN))


def test_notes_say_what_was_assumed(tmp_path, out):
    stacked = {"model.layers.0.mlp.experts.down_proj": np.ones((2, 32, 32), np.float32)}
    save_file(weights() | stacked, tmp_path / "lone.safetensors")
    report = quantize_checkpoint(tmp_path / "lone.safetensors", "mxfp4", out, exclude=["k_proj"])
    unknown, experts = report.notes
    assert "is unknown" in unknown and "not quantized" in experts and report.loaders == ()
    assert json.loads((out / "config.json").read_text()).keys() == {"quantization_config"}


@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_block", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_weights_that_are_not_finite_are_refused(tmp_path, scheme, value):
    tensors = weights(np.float64)
    tensors[V][-1, -1] = value
    with pytest.raises(nf.CheckpointError, match=r"v_proj.weight' holds NaN or infinity"):
        quantize_checkpoint(write(tmp_path / "source", tensors), scheme, tmp_path / "new/out")
    assert listing(tmp_path) == ["source"]


@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp4"])
@pytest.mark.parametrize("config", [True, False])
def test_a_quantized_source_is_refused(source, out, tmp_path, scheme, config):
    quantize_checkpoint(source, scheme, out)
    if not config:
        (out / "config.json").unlink()
    with pytest.raises(nf.CheckpointError, match="already quantized"):
        quantize_checkpoint(out, "nvfp4", tmp_path / "twice")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "nvpf4"}, "did you mean 'nvfp4'"),
        ({"scheme": "amxfp4"}, "compressed-tensors has no amxfp4"),
        ({"scale_rule": "floor"}, "no scale rule 'floor'"),
        ({"dialect": "compressed-tensor"}, "did you mean 'compressed-tensors'"),
        ({"device": "gpu"}, "unknown device"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"include": "lm_head"}, "tied to the embedding"),
    ],
)
def test_bad_arguments(source, out, options, message):
    with pytest.raises(nf.Error, match=message):
        quantize_checkpoint(source, output=out, **{"scheme": "nvfp4", **options})


def test_only_a_new_or_empty_folder_outside_the_source_is_written(source, out, tmp_path):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "file").touch()
    for output, message in [
        (source, "already exists"),
        (tmp_path, "already exists"),
        (tmp_path / "file", "already exists"),
        (tmp_path / "file/out", "could not write"),
        (tmp_path / "out.safetensors", "is a folder"),
        (source / "a/b", "inside the source"),
        (tmp_path / "link/out", "inside the source"),
    ]:
        with pytest.raises(nf.CheckpointError, match=message):
            quantize_checkpoint(source, "mxfp4", output)
    out.mkdir()
    quantize_checkpoint(source, "mxfp4", out)
    assert stored(out)


def test_an_output_that_appears_meanwhile_is_kept(source, out):
    with pytest.raises(nf.CheckpointError, match="could not write"):
        quantize_checkpoint(
            source, "mxfp4", out, progress=lambda *_: (out / "theirs").mkdir(parents=True, exist_ok=True)
        )
    assert listing(out) == ["theirs"] and listing(out.parent) == ["out", "source"]


def test_a_disk_that_is_too_small_is_noticed_first(source, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(nf.CheckpointError, match="has 1,000 free"):
        quantize_checkpoint(source, "mxfp4", out)
    assert listing(out.parent) == ["source"]


def test_a_disk_that_fills_up_leaves_nothing(source, out, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(nf.CheckpointError, match="No space left"):
        quantize_checkpoint(source, "mxfp4", out)
    assert listing(out.parent) == ["source"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_gpu_writes_the_same_tensors(tmp_path, scheme, dtype):
    source = write(tmp_path / "source", weights(dtype), {**CONFIG, "dtype": np.dtype(dtype).name})
    rule = nf.scheme(scheme).default_rule  # a search may break near-ties differently
    cpu, gpu = (quantize_checkpoint(source, scheme, tmp_path / d, device=d, scale_rule=rule) for d in ("cpu", "cuda"))
    assert stored(tmp_path / "cuda") == stored(tmp_path / "cpu")
    assert gpu.sqnr == pytest.approx(cpu.sqnr, abs=0.01)


@pytest.mark.gpu
def test_a_gpu_searches_as_well(source, tmp_path):
    cpu, gpu = (quantize_checkpoint(source, "nvfp4", tmp_path / device, device=device) for device in ("cpu", "cuda"))
    assert gpu.sqnr == pytest.approx(cpu.sqnr, abs=1e-3)
