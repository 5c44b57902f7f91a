"""Time and peak anonymous memory of `quantize_checkpoint`, on generated checkpoints of two sizes. Linux only.

    python benchmarks/checkpoint.py [--gigabytes 0.5 4] [--schemes nvfp4 fp8_row] [--device cuda] [--folder DIR]

Memory above that of the imports must stay under three times the largest tensor plus 200 MB; the exit status is 1 if
it does not. Mapped pages of the source are not anonymous: the kernel takes them back whenever it needs to.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np

import narrowfloat as nf
from narrowfloat.checkpoints import quantize_checkpoint
from narrowfloat.checkpoints.containers.safetensors import Spec, Writer

BLOCK = {  # of a Llama with about a billion parameters
    **{"self_attn.q_proj": (2048, 2048), "self_attn.k_proj": (512, 2048), "self_attn.v_proj": (512, 2048)},
    **{"self_attn.o_proj": (2048, 2048), "mlp.gate_proj": (8192, 2048), "mlp.up_proj": (8192, 2048)},
    "mlp.down_proj": (2048, 8192),
}


def generate(path: Path, gigabytes: float) -> int:
    """Writes bfloat16 blocks up to about that size, and returns the bytes of the largest tensor."""
    block = {name: Spec("BF16", shape) for name, shape in BLOCK.items()}
    n_blocks = max(1, round(gigabytes * 1e9 / sum(spec.nbytes for spec in block.values())))
    specs = {f"model.layers.{i}.{name}.weight": spec for i in range(n_blocks) for name, spec in block.items()}
    size = max(spec.size for spec in block.values())
    values = (0.02 * np.random.default_rng(0).standard_normal(size, np.float32)).astype(ml_dtypes.bfloat16)
    with Writer(path, specs, {}) as file:
        for name, spec in specs.items():
            file.write(name, values[: spec.size])
    return values.nbytes


def anonymous_bytes(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0])


def warm_up(scheme: str, device: str) -> int:
    """Loads the back end, which counts as an import."""
    nf.dequantize(nf.quantize(np.ones((128, 128), np.float32), scheme).to(device))
    return os.getpid()


def measure(source: Path, scheme: str, device: str) -> tuple[float, int, float]:
    """Seconds, peak anonymous bytes above the imports, and SQNR, of a fresh process that is watched from this one."""
    output = source.with_name("output")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        pid = worker.submit(warm_up, scheme, device).result()
        peak = baseline = anonymous_bytes(pid)
        start = time.perf_counter()
        job = worker.submit(quantize_checkpoint, source, scheme, output, device=device)
        while not job.done():
            peak = max(peak, anonymous_bytes(pid))
            time.sleep(0.002)
        seconds = time.perf_counter() - start
    shutil.rmtree(output, ignore_errors=True)
    return seconds, peak - baseline, job.result().sqnr


def copy_seconds(source: Path) -> float:
    """What the disk allows: a plain copy, flushed as the output is."""
    start = time.perf_counter()
    with shutil.copyfile(source, source.with_name("copy")).open("r+b") as file:
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    source.with_name("copy").unlink()
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.5, 4])
    parser.add_argument("--schemes", nargs="+", default=["nvfp4", "mxfp4", "fp8_row"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", help="where to put the checkpoints; it needs twice the largest size")
    options = parser.parse_args()

    print("source GB  scheme      seconds  source GB/s  copy seconds  SQNR dB  peak MB  bound MB")
    within_bound = True
    for gigabytes in options.gigabytes:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            source = Path(folder) / "source.safetensors"
            bound = 3 * generate(source, gigabytes) + 200e6
            size, copy = source.stat().st_size / 1e9, copy_seconds(source)
            for scheme in options.schemes:
                seconds, peak, sqnr = measure(source, scheme, options.device)
                within_bound &= peak < bound
                print(
                    f"{size:9.2f}  {scheme:10}  {seconds:7.2f}  {size / seconds:11.2f}  {copy:12.2f}  {sqnr:7.2f}  "
                    f"{peak / 1e6:7.0f}  {bound / 1e6:8.0f}"
                )
    return 0 if within_bound else 1


if __name__ == "__main__":
    sys.exit(main())
