"""Jobs that are stopped and resumed, and jobs on executors."""

import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import distributed
import numpy as np
import pytest
from small_checkpoints import V, weights, write

import narrowfloat as nf
from narrowfloat.checkpoints import compare_checkpoints, convert_checkpoint, quantize_checkpoint

SHARD = 20_000


@pytest.fixture
def source(tmp_path):
    quantize_checkpoint(write(tmp_path / "plain", n_shards=3), "nvfp4", tmp_path / "source", dialect="narrowfloat")
    return tmp_path / "source"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def finished(folder):
    return {path.name: path.stat().st_ino for path in folder.glob(".out.*.partial/result/*")}


def start(source, action):
    """A conversion in another process, which does `action` when it is half done."""
    program = f"""
import os, sys
from narrowfloat.checkpoints import convert_checkpoint
def progress(done, total):
    if done > total / 2:
        {action}
convert_checkpoint({str(source)!r}, "float32", {str(source.parent / "out")!r},
                   max_shard_bytes={SHARD}, progress=progress)
"""
    return subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def interrupt(done, total):
    if done > total / 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize("stop", ["kill", "interrupt"])
def test_a_stopped_job_carries_on_without_redoing_finished_shards(source, tmp_path, stop):
    if stop == "kill":
        process = start(source, "os.kill(os.getpid(), 9)")
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    else:
        with pytest.raises(KeyboardInterrupt):
            convert_checkpoint(source, "float32", tmp_path / "out", max_shard_bytes=SHARD, progress=interrupt)
    before = finished(tmp_path)
    assert len(before) >= 2 and not (tmp_path / "out").exists()

    resumed = convert_checkpoint(source, "float32", tmp_path / "out", max_shard_bytes=SHARD)
    whole = convert_checkpoint(source, "float32", tmp_path / "whole", max_shard_bytes=SHARD)
    assert {name: (tmp_path / "out" / name).stat().st_ino for name in before} == before
    assert (resumed.resumed_shards, whole.resumed_shards, resumed.tensors) == (len(before), 0, whole.tensors)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole") and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("change", ["rule", "source"])
def test_another_job_s_shards_are_not_used(tmp_path, change):
    source, options = write(tmp_path / "source"), {"max_shard_bytes": SHARD, "scale_rule": "amax"}
    with pytest.raises(KeyboardInterrupt):
        quantize_checkpoint(source, "nvfp4", tmp_path / "out", progress=interrupt, **options)
    assert finished(tmp_path)
    if change == "rule":
        options["scale_rule"] = "search"
    else:
        os.utime(source / "model.safetensors", (1, 1))
    assert quantize_checkpoint(source, "nvfp4", tmp_path / "out", **options).resumed_shards == 0
    assert not list(tmp_path.glob(".*"))


def test_two_processes_do_not_share_a_job(source, tmp_path):
    process = start(source, "print(flush=True); sys.stdin.read()")
    process.stdout.readline()
    with pytest.raises(nf.CheckpointError, match="another process is writing"):
        convert_checkpoint(source, "float32", tmp_path / "out", max_shard_bytes=SHARD)
    process.communicate()
    assert process.returncode == 0 and len(nf.load(tmp_path / "out")) == len(weights())


@contextmanager
def dask():
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client.get_executor(pure=False)


@pytest.mark.parametrize(
    "make",
    [lambda: ThreadPoolExecutor(3), lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")), dask],
    ids=["threads", "processes", "dask"],
)
def test_an_executor_writes_the_same_files(tmp_path, monkeypatch, make):
    plain, damaged = write(tmp_path / "plain", n_shards=2), weights()
    damaged[V][0, 0] = np.nan

    def run(name, executor):
        options = {"executor": executor, "max_shard_bytes": SHARD}
        report = quantize_checkpoint("plain", "nvfp4", f"{name}-a", **options)
        conversion = convert_checkpoint(f"{name}-a", "narrowfloat", f"{name}-b", **options)
        comparison = compare_checkpoints(plain, f"{name}-b", executor=executor)
        return report.tensors, conversion.tensors, comparison, *(contents(tmp_path / f"{name}-{x}") for x in "ab")

    with make() as executor:
        monkeypatch.chdir(tmp_path)  # the workers need not share it
        assert run("there", executor) == run("here", None)
        with pytest.raises(nf.CheckpointError, match=r"v_proj.*NaN"):
            quantize_checkpoint(write(tmp_path / "damaged", damaged), "mxfp4", "out", executor=executor)
    assert not list(tmp_path.glob(".*")) and not (tmp_path / "out").exists()


def test_a_task_carries_no_tensor_and_notices_another_file(source):
    pickled = pickle.dumps(nf.load(source).entries[V])
    assert len(pickled) < 3000 and pickle.loads(pickled).read().shape == (64, 128)
    pickled = pickle.dumps(nf.load(source.with_name("plain")).entries[V])
    for path in source.with_name("plain").iterdir():
        os.utime(path, (1, 1))
    with pytest.raises(nf.CheckpointError, match="has changed"):
        pickle.loads(pickled)


def test_shards_with_the_scales_of_another_calibration_are_not_used(source, tmp_path):
    def calibrate(value):
        scales = {f"attention.{letter}_scale": {"form": "multiplier", "values": value} for letter in "kv"}
        known = {"version": "1.0", "activations": {}, "kv_cache": "fp8_tensor", "scales": scales}
        (source / "narrowfloat_calibration.json").write_text(json.dumps(known))

    calibrate(1)
    with pytest.raises(KeyboardInterrupt):
        convert_checkpoint(source, "modelopt", tmp_path / "out", max_shard_bytes=SHARD, progress=interrupt)
    assert finished(tmp_path)
    calibrate(2)
    assert convert_checkpoint(source, "modelopt", tmp_path / "out", max_shard_bytes=SHARD).resumed_shards == 0
