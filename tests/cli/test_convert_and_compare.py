"""`narrowfloat convert` and `compare`, run as a user runs them, and the comparison behind the second."""

import json
import math
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from small_checkpoints import OUT, Q, weights, write

import narrowfloat as nf
from narrowfloat.checkpoints import compare_checkpoints, quantize_checkpoint
from narrowfloat.checkpoints.pipeline import chunks

X = np.random.default_rng(0).standard_normal((300, 200), np.float32)


@pytest.fixture
def command(tmp_path):
    quantize_checkpoint(write(tmp_path / "plain"), "nvfp4", tmp_path / "q", dialect="narrowfloat")
    return lambda line: subprocess.run(
        [sys.executable, "-m", "narrowfloat", *line.split()], cwd=tmp_path, capture_output=True, text=True
    )


def compare(tmp_path, a, b):
    for name, tensors in (("a", a), ("b", b)):
        nf.save(tmp_path / f"{name}.safetensors", tensors)
    return compare_checkpoints(tmp_path / "a.safetensors", tmp_path / "b.safetensors")


def test_convert_says_what_was_inexact_and_refuses_a_loss(command, tmp_path):
    result = command("convert q --to compressed-tensors -o ct --max-shard-size 20kB")
    assert "its multiplier was rounded to a divisor, in float32's last bit" in result.stdout
    assert len(list(tmp_path.glob("ct/*.safetensors"))) > 2
    assert "Wrote same (narrowfloat) from narrowfloat, exactly." in command("convert q --to narrowfloat -o same").stdout
    result = command("convert q --to narrowfloat --scheme mxfp4 -o mx")
    (message,) = (line for line in result.stderr.splitlines() if not line.startswith("Converting"))
    assert (result.returncode, result.stdout) == (1, "") and "--requantize" in message
    assert (
        "requantized, at an SQNR of 1" in command("convert q --to narrowfloat --scheme mxfp4 -o mx --requantize").stdout
    )


def test_compare_prints_the_worst_first_plots_and_sets_the_status(command, tmp_path):
    result = command("compare plain q --min-sqnr 20 --plot e.svg")
    rows = [line.split() for line in result.stdout.splitlines() if line.startswith("model.")]
    assert result.returncode == 0 and len(rows) == len(weights())
    assert [float(row[3]) for row in rows] == sorted(float(row[3]) for row in rows) and rows[-1][3:] == ["inf", "0"]
    assert "model.layers.*.mlp.down_proj" in (tmp_path / "e.svg").read_text()
    assert ElementTree.parse(tmp_path / "e.svg").getroot().tag.endswith("svg")

    result = command("compare plain q --min-sqnr 30 --json")
    found = json.loads(result.stdout)["tensors"]
    assert (
        result.returncode == 1
        and f"7 of 9 tensors are below --min-sqnr 30; the worst is '{rows[0][0]}'" in result.stderr
    )
    assert (found[0]["kinds"], found[-1]["sqnr"], found[-1]["identical"]) == (["bfloat16", "nvfp4"], None, True)


@pytest.mark.parametrize("a_scheme", [None, "fp8_block"])
def test_the_figures_are_those_of_every_value(tmp_path, monkeypatch, a_scheme):
    monkeypatch.setattr(chunks, "_CHUNK_SIZE", 5000)
    a, b = nf.quantize(X, a_scheme) if a_scheme else X, nf.quantize(X, "mxfp4")
    reference = (nf.dequantize(a) if a_scheme else X).astype(np.float64)
    errors = nf.dequantize(b) - reference
    (found,) = compare(tmp_path, {Q: a}, {Q: b}).tensors
    assert found.sqnr == pytest.approx(20 * np.log10(np.linalg.norm(reference) / np.linalg.norm(errors)), abs=1e-4)
    assert found.max_error == pytest.approx(np.abs(errors).max())


def test_what_is_flagged(tmp_path):
    spoilt, mask = X.copy(), np.float32([0, -np.inf, np.nan])
    spoilt[5, 5] = np.inf
    a = {"gone": X, "turned": X, OUT: X, "inf": X, "mask": mask, "n": np.int64([2**40]), "zero": X * 0, "none": X[:0]}
    b = {"new": X, "turned": X.T, OUT: nf.quantize(spoilt, "mxfp8"), "inf": spoilt, "mask": mask, "n": a["n"] + 1}
    b |= {"zero": X, "none": X[:0], "p.input_scale": np.float32(1), "p.k_scale": np.float32("nan")}
    comparison = compare(tmp_path, a, b)
    assert {each.name: each.problem or each.sqnr for each in comparison.tensors} == {
        "gone": "missing from B",
        "new": "missing from A",
        "p.k_scale": "missing from A",
        "turned": "its shape in B is (200, 300)",
        OUT: "non-finite scales in B",
        "inf": "NaN or infinity on one side",
        "zero": -math.inf,
        "n": pytest.approx(20 * math.log10(2**40)),
        "mask": math.inf,
        "none": math.inf,
    }
    assert len(comparison.below(-math.inf)) == 6 and comparison.unmatched_scales == ("p.input_scale", "p.k_scale")


def test_stacked_experts_are_matched_with_their_originals(tmp_path):
    tensors = {"model.layers.0.mlp.experts.down_proj": X.reshape(3, 100, 200)[:, :96, :96].copy()}
    quantize_checkpoint(
        write(tmp_path / "a", tensors, {"model_type": "gpt_oss"}), "mxfp8", tmp_path / "b", dialect="narrowfloat"
    )
    for pair in ("ab", "ba"):
        (found,) = compare_checkpoints(*(tmp_path / name for name in pair)).tensors
        assert found.name in tensors and 30 < found.sqnr < 33
