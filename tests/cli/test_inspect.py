"""`narrowfloat inspect`, run as a user runs it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import narrowfloat as nf
from narrowfloat.checkpoints import inspect_checkpoint
from narrowfloat.checkpoints.containers.interface import TensorSpec
from narrowfloat.checkpoints.containers.safetensors import Writer

X = np.ones((64, 128), np.float32)


def inspect(*arguments, **options):
    command = [sys.executable, "-m", "narrowfloat", "inspect", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("suffix", ["safetensors", "ptd"])
def test_the_table_and_the_json(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    nf.save(path, {"w": nf.quantize(X, "mxfp4", axis=0), "fp6": nf.cast(X, "e2m3"), "n": np.int64(1), "none": X[:0]})
    rows = {line.split()[0]: line.split()[1:] for line in inspect(path).stdout.splitlines() if line}
    assert rows["w"] == ["float4_e2m1fn", "mxfp4,", "axis", "-2", "64x128", "4.25", "4.4", "kB"]
    assert rows["fp6"] == ["float6_e2m3fn", "64x128", "6.00", "6.1", "kB"]
    assert rows["n"] == ["int64", "scalar", "64.00", "8", "bytes"]
    assert rows["total"] == ["4", "16,385", "5.13", "10.5", "kB"]
    found = json.loads(inspect(path, "--json").stdout)
    assert found["tensors"][-1] == {
        **{"name": "w", "dtype": "float4_e2m1fn", "shape": [64, 128], "scheme": "mxfp4", "axis": -2, "layout": "plain"},
        **{"values": 8192, "bytes": 4352, "bits_per_value": 4.25, "parts": ["w.elements", "w.scales"]},
    }
    assert (found["dialect"], found["totals"]["bytes"]) == ("narrowfloat", 4352 + 6144 + 8)


def test_a_name_cannot_act_on_the_terminal(tmp_path):
    name = "\x1b[2J[bold red]a[/]\r\n\x9b\u202e{0}:smile:"
    nf.save(tmp_path / "\x1b.safetensors", {name: X}, metadata={name: name})
    for options in ([], ["--json"]):
        text = inspect(tmp_path / "\x1b.safetensors", *options, env=os.environ | {"FORCE_COLOR": "1"}).stdout
        assert text.replace("\n", "").isprintable() and "[bold red]a[/]\\r\\n" in text and "{0}:smile:" in text


def test_only_headers_are_read_and_a_shard_will_do(tmp_path):
    path = tmp_path / "model-00002-of-00009.safetensors"
    header = json.dumps({"a": {"dtype": "BF16", "shape": [2**19, 2**20], "data_offsets": [0, 2**40]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + 2**40)  # a terabyte of holes
    assert "1.1 TB" in inspect(path, timeout=120).stdout


def test_a_hub_model_s_weights_are_not_downloaded(tmp_path):
    result = inspect("HuggingFaceTB/SmolLM2-135M-Instruct", "--json", env=os.environ | {"HF_HUB_CACHE": str(tmp_path)})
    assert json.loads(result.stdout)["totals"]["values"] == 134_515_008
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 1e6


def test_what_load_refuses_is_listed_as_it_is_stored(tmp_path):
    with Writer(tmp_path / "a", {"p.qweight": TensorSpec("I32", (1,))}, {}) as file:
        file.write("p.qweight", np.zeros(1, np.int32))
    found = inspect_checkpoint(tmp_path / "a")
    assert (found["dialect"], found["tensors"][0]["dtype"]) == (None, "int32") and "AWQ or GPTQ" in found["notes"][0]


def test_a_bad_file_gets_one_message(tmp_path):
    (tmp_path / "a.safetensors").write_text("<html>404")
    result = inspect(tmp_path / "a.safetensors")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "a.safetensors is a web page" in result.stderr
