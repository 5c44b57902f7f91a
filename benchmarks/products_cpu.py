"""Products on the CPU beside torch and ggml, through the public API.

    python benchmarks/products_cpu.py [--shape 16384 8192] [--rows 1 16]

Every contender gets the same random values and the same threads (limit them with taskset), and is checked before it is
timed. They take turns, so a busy spell slows all, and the others' weights push each one's out of the caches. A figure
is the best call. Our activations are bfloat16. ggml takes part if llama-cpp-python can be imported; it always rounds
its activations to int8. NARROWFLOAT_CPU_TARGET chooses our SIMD target.

Without --shape, the layers of two small models follow the large weight. Those weights may stay in the caches.
"""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import ggml
import numpy as np
import torch
from report import Row, print_table
from timing_cpu import N_THREADS, best_times, reading

import narrowfloat as nf

FP4, FP8 = ("mxfp4", "nvfp4"), ("fp8_row",)
LARGE = (16384, 8192)
SMOLLM2_360M = [(2560, 960), (960, 2560), (960, 960), (320, 960)]
QWEN2_1_5B = [(8960, 1536), (1536, 8960)]  # no kernel was tuned on these
MANY_ROWS = (16, 64, 256, 512)
OVER_BFLOAT16 = {"torch bfloat16": 0.85}
N_CHECKED = 64  # columns of a result, evenly spaced


class Case(NamedTuple):
    m: int
    schemes: tuple[str, ...]
    goals: dict[str, float]
    activations: str | None = None
    backward: bool = False


CASES = [
    Case(1, FP4, {"torch bfloat16": 2.5}),
    Case(1, FP8, {"torch bfloat16": 1.3}),
    Case(1, FP4, {"ggml": 2}, "int8"),
    Case(16, FP4, {"ggml": 1.2} | OVER_BFLOAT16),
    Case(16, FP4, {}, "int8"),
    Case(64, FP4[1:], OVER_BFLOAT16),
    Case(256, FP4, {"torch float32": 0.9} | OVER_BFLOAT16),
    Case(256, FP8, OVER_BFLOAT16),
    Case(256, FP4[:1], {}, backward=True),
    Case(512, FP4[1:], OVER_BFLOAT16),
]
LAYER_CASES = [Case(m, FP4[1:], OVER_BFLOAT16) for m in MANY_ROWS]


def check(name: str, result: Any, x: torch.Tensor, w: torch.Tensor, tolerance: float) -> None:
    """The error's norm, relative to the result's."""
    columns = slice(None, None, max(len(w) // N_CHECKED, 1))
    exact = x.double() @ w[columns].double().T
    error = (torch.as_tensor(result)[:, columns].double() - exact).norm() / exact.norm()
    assert error < tolerance, f"{name} is off by {error:.2g}"


def ggml_blocks(w: Any, scheme: str) -> Any:
    blocks = ggml.empty_blocks(w.shape, scheme)
    with ThreadPoolExecutor(N_THREADS) as threads:
        parts = np.array_split(w, N_THREADS), [scheme] * N_THREADS, np.array_split(blocks, N_THREADS)
        list(threads.map(ggml.quantize, *parts))
    return blocks


def rows_of(cases: list[Case], shape: tuple[int, int], seconds: float) -> Iterator[Row]:
    w = torch.randn(shape)
    dense = {"torch float32": w, "torch bfloat16": w.bfloat16()}
    for scheme in dict.fromkeys(scheme for case in cases for scheme in case.schemes):
        q = nf.quantize(w, scheme)
        values = nf.dequantize(q)
        blocks = ggml_blocks(w.numpy(), scheme) if ggml.PACKAGE and scheme in FP4 else None
        for case in (case for case in cases if scheme in case.schemes):
            x = torch.randn(case.m, shape[not case.backward]).bfloat16()
            turned = torch.t if case.backward else lambda matrix: matrix
            product = partial(nf.matmul if case.backward else nf.linear, x, q, activations=case.activations)
            # Without bfloat16 instructions, torch takes minutes for one GEMM by a transposed view.
            weights = {name: turned(d).contiguous() for name, d in dense.items()}
            peers = {name: partial(torch.nn.functional.linear, x.to(d.dtype), d) for name, d in weights.items()}
            with ExitStack() as stack:
                if blocks is not None and not case.backward:
                    peers["ggml"] = stack.enter_context(ggml.linear(x.float().numpy(), blocks, scheme, N_THREADS))
                check("ours", product(), x, turned(values), 0.012 if case.activations else 0.004)
                for name, call in peers.items():  # ggml quantizes the weight in its own way
                    check(name, call(), x, turned(w), 0.2 if name == "ggml" else 0.01)
                calls = {"ours": product} | peers | ({"ceiling": reading(q.nbytes)} if case.m == 1 else {})
                speeds = {name: 2e-9 * case.m * w.numel() / t for name, t in best_times(calls, seconds).items()}

            kind = "backward" if case.backward else case.activations or "exact"
            name = f"{scheme} {shape[0]}x{shape[1]}, M = {case.m}, {kind}"
            ours, ceiling = speeds.pop("ours"), speeds.pop("ceiling", None)
            goals = {peer: least for peer, least in case.goals.items() if peer in peers}
            yield Row("GEMM", name, "GFLOP/s", ours, speeds, goals, ceiling)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=2, help="N, and K in multiples of 64")
    parser.add_argument("--rows", type=int, nargs="+", choices=[1, *MANY_ROWS], default=[1, *MANY_ROWS], help="M")
    options = parser.parse_args()
    torch.set_num_threads(N_THREADS)
    torch.manual_seed(0)
    if not ggml.PACKAGE:
        print("llama-cpp-python is not installed, so the goals against ggml are not measured", file=sys.stderr)
    runs = [(CASES, options.shape or LARGE, 10)]
    if not options.shape:
        runs += [(LAYER_CASES, shape, 1.5) for shape in SMOLLM2_360M + QWEN2_1_5B]
    print_table(
        row
        for cases, shape, seconds in runs
        for row in rows_of([case for case in cases if case.m in options.rows], shape, seconds)
    )


if __name__ == "__main__":
    main()
