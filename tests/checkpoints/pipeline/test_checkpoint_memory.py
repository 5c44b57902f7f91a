"""The memory bound."""

import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import narrowfloat as nf
from narrowfloat.checkpoints import compare_checkpoints, convert_checkpoint
from narrowfloat.checkpoints.pipeline import chunks

BENCHMARK = Path(__file__).parents[3] / "benchmarks/checkpoint.py"


def test_memory_stays_within_the_bound_for_an_output_that_exceeds_it(tmp_path):
    arguments = ["--gigabytes", "0.75", "--schemes", "fp8_row", "--only", "quantize", "--no-peer"]
    arguments += ["--folder", tmp_path]
    result = subprocess.run([sys.executable, BENCHMARK, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_stack_of_experts_is_never_unpacked_whole(tmp_path, monkeypatch):
    """With chunks this small, the bound's 200 MB are not needed."""
    monkeypatch.setattr(chunks, "_CHUNK_SIZE", 1 << 14)
    values = np.random.default_rng(0).standard_normal((2, 1024, 2048), np.float32)
    source, name = tmp_path / "a.safetensors", "mlp.experts.down_proj"
    nf.save(source, {f"{name}.weight": (q := nf.quantize(values, "mxfp4")), f"{name}_bias": values[:, :, 0]})
    jobs = [
        partial(convert_checkpoint, source, "bfloat16", tmp_path / "bfloat16"),
        partial(convert_checkpoint, source, "float16", tmp_path / "float16"),
        partial(convert_checkpoint, source, "narrowfloat", tmp_path / "wider", scheme="mxfp8"),
        partial(convert_checkpoint, source, "narrowfloat", tmp_path / "anew", scheme="amxfp4", requantize=True),
        partial(compare_checkpoints, source, tmp_path / "bfloat16"),
        partial(compare_checkpoints, tmp_path / "bfloat16", source),
    ]
    for job in jobs:
        tracemalloc.start()
        try:
            job()
            assert tracemalloc.get_traced_memory()[1] < 3 * q.nbytes, job
        finally:
            tracemalloc.stop()
