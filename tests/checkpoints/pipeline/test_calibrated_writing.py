"""What the pipeline does around a calibrator."""

import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import tiny_models
from fake_calibrator import FakeCalibrator
from typer.testing import CliRunner

import narrowfloat as nf
from narrowfloat.checkpoints import quantize_checkpoint
from narrowfloat.cli import app


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for model_type in ("llama", "gpt2", "gpt_oss"):
        tiny_models.save(root / model_type, model_type)
    return root


@pytest.fixture
def fake(monkeypatch):
    return FakeCalibrator(monkeypatch)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("model_type", "scheme", "dialect"),
    [
        *(("llama", "nvfp4", each) for each in ("compressed-tensors", "modelopt", "gguf", "mlx", "comfyui")),
        ("llama", "fp8_row", "compressed-tensors"),
        ("llama", "fp8_block", "fp8"),
        ("llama", "mxfp6", "quark"),
        ("gpt2", "nvfp4", "narrowfloat"),
        ("gpt2", "fp8_row", "narrowfloat"),
        ("gpt_oss", "mxfp4", "gpt-oss"),
        ("gpt_oss", "nvfp4", "modelopt"),
        ("gpt_oss", "nvfp4", "narrowfloat"),
    ],
)
def test_the_calibrated_values_are_written(models, fake, tmp_path, model_type, scheme, dialect):
    options = {"dialect": dialect, "loaders": "narrowfloat"}
    fake.skipped = "k_proj"
    quantize_checkpoint(models / model_type, scheme, tmp_path / "plain", **options)
    report = quantize_checkpoint(models / model_type, scheme, tmp_path / "out", calibrate=True, **options)
    plain, written = nf.load(tmp_path / "plain"), nf.load(tmp_path / "out")
    assert list(plain) == list(written)
    for name in (name for name, entry in plain.entries.items() if entry.scheme):
        sign = 1 if "k_proj" in name else -1
        np.testing.assert_array_equal(nf.dequantize(written[name]), sign * nf.dequantize(plain[name]), name)
    negated = [each.sqnr for each in report.tensors if each.quantized and "k_proj" not in each.name]
    assert negated == pytest.approx([-6.02] * len(negated), abs=0.3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "plain"]


def test_worker_processes_write_the_same_files(models, fake, tmp_path):
    options = {"activations": "nvfp4", "kv_cache": "fp8", "max_shard_bytes": 100_000}
    quantize_checkpoint(models / "llama", "nvfp4", tmp_path / "a", **options)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        quantize_checkpoint(models / "llama", "nvfp4", tmp_path / "b", executor=executor, **options)
    assert files(tmp_path / "a") == files(tmp_path / "b")


def test_nearest_rounding_is_written_if_calibration_does_worse(models, fake, tmp_path):
    fake.kl = 0.3
    quantize_checkpoint(models / "llama", "nvfp4", tmp_path / "plain")
    report = quantize_checkpoint(models / "llama", "nvfp4", tmp_path / "out", calibrate=True)
    assert files(tmp_path / "plain").items() < files(tmp_path / "out").items()
    assert any("nearest rounding was written" in note for note in report.notes)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError, nf.UnavailableError])
def test_finished_work_is_kept_for_the_same_job_only(models, fake, tmp_path, failure):
    def fail():
        raise failure

    (text := tmp_path / "text.txt").write_text("one")
    fake.after_saving = fail
    for content, seed in [("one", 0), ("one", 0), ("two", 0), ("one", 1)]:
        text.write_text(content)
        with pytest.raises(failure):
            quantize_checkpoint(models / "llama", "mxfp4", tmp_path / "out", calibration_text=text, seed=seed)
    first, again, *others = (settings.folder for settings in fake.opened)
    assert first == again
    assert len({first, *others}) == 3
    assert (first / "weights.safetensors").exists()
    fake.after_saving = lambda: None
    quantize_checkpoint(models / "llama", "mxfp4", tmp_path / "out", calibration_text=text)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "text.txt"]


def test_a_second_run_is_refused_meanwhile(models, fake, tmp_path):
    def run_again():
        with pytest.raises(nf.CheckpointError, match="another process is writing"):
            quantize_checkpoint(models / "llama", "mxfp4", tmp_path / "out", calibrate=True)

    fake.after_saving = run_again
    quantize_checkpoint(models / "llama", "mxfp4", tmp_path / "out", calibrate=True)
    assert len(fake.opened) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "amxfp4", "dialect": "narrowfloat"}, "cannot be calibrated"),
        ({"layers": {"down_proj": "amxfp4"}}, "cannot be calibrated"),
        ({"dialect": "fp8"}, "fp8 has no nvfp4"),
        ({"layers": {"dwn_proj": "fp8_row"}}, "matches no weight matrix"),
        ({"layers": {"down_proj": "fp8_tensor"}, "scheme": "fp8_block", "dialect": "fp8"}, "block"),
        ({"calibration_text": "missing.txt"}, "missing.txt cannot be read"),
        ({"calibration_tokens": 0}, "an integer from 1"),
        ({"bits": 4.2}, r"from 4\.50\d to 8\.\d+ bits"),
        ({"bits": float("nan")}, "bits is nan"),
        ({"bits": 9, "scheme": "fp8_row"}, "nothing to choose from"),
        ({"bits": 5, "calibrate": False}, "needs calibration"),
        ({"seed": 1, "calibrate": None}, "no effect without calibration"),
        ({"activations": "fp8_block"}, "not a scheme for activations"),
        ({"activations": "fp8_row"}, "vLLM has no kernel .* activations='nvfp4'"),
        ({"activations": "mxfp4", "dialect": "gguf"}, "gguf dialect cannot record mxfp4 activations"),
        ({"kv_cache": "fp8", "dialect": "gguf"}, "cannot record the scales of an FP8 KV cache"),
        ({"kv_cache": "nvfp4"}, "KV cache cannot be"),
    ],
)
def test_what_the_headers_refuse_is_refused_before_the_model_runs(models, fake, tmp_path, options, message):
    with pytest.raises(nf.Error, match=message):
        quantize_checkpoint(
            models / "llama", output=tmp_path / "out", **{"scheme": "nvfp4", "calibrate": True} | options
        )
    assert not fake.opened
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_found_before_the_model_runs(models, fake, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=300_000)  # enough for the output, but not for the work too
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(nf.CheckpointError, match="300,000 free"):
        quantize_checkpoint(models / "llama", "nvfp4", tmp_path / "new" / "out", calibrate=True)
    assert not fake.opened
    assert not list(tmp_path.iterdir())
    quantize_checkpoint(models / "llama", "nvfp4", tmp_path / "out")


def test_the_command_shows_stages_and_ends_with_both_divergences(models, fake, tmp_path):
    command = ["quantize", str(models / "llama"), "--scheme", "nvfp4", "-o"]
    assert "--calibrate" in CliRunner().invoke(app, [*command, str(tmp_path / "plain")]).stdout
    result = CliRunner().invoke(app, [*command, str(tmp_path / "out"), "--bits", "5.5"], catch_exceptions=False)
    assert "Fitting the weights: 50% of 2 steps, 0:00:00 left" in result.stderr
    assert "mlp.down_proj (fp8_row)" in result.stdout
    assert [line.split() for line in result.stdout.splitlines()[-2:]] == [
        ["calibrated", "(written)", "0.1", "90.0%"],
        ["nearest", "0.2", "80.0%"],
    ]
