"""Products on the CPU beside torch and ggml, through the public API.

    python benchmarks/products_cpu.py [--shape 16384 8192] [--targets avx2 avx512]

Every contender gets the same random values and the same threads (limit them with taskset), and is checked before it is
timed. They take turns, so a busy spell slows all, and the others' weights push each one's out of the caches. A figure
is the best call. Our activations are bfloat16. ggml takes part if llama-cpp-python can be imported; it always rounds
its activations to int8.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import ggml
import numpy as np
import torch
from report import Row, print_table

import narrowfloat as nf
from narrowfloat.backends import cpu

N_THREADS = int(os.environ.get("NARROWFLOAT_THREADS") or torch.get_num_threads())
FP4, FP8 = ("mxfp4", "nvfp4"), ("fp8_row",)
N_CHECKED = 64  # columns of a result, evenly spaced
SETTLE = 0.02  # seconds in which OpenMP's threads stop spinning on the cores that the next contender needs


class Case(NamedTuple):
    m: int
    schemes: tuple[str, ...]
    against: str
    target: float | None
    activations: str | None = None
    backward: bool = False


CASES = [
    Case(1, FP4, "torch bfloat16", 2.5),
    Case(1, FP8, "torch bfloat16", 1.3),
    Case(1, FP4, "ggml", 1.2, "int8"),
    Case(16, FP4, "ggml", 1.2),
    Case(16, FP4, "ggml", None, "int8"),
    Case(256, FP4, "torch float32", 0.9),
    Case(256, FP4[:1], "torch float32", None, backward=True),
]
SMALL_CASES = [Case(1, FP4 + FP8, "torch bfloat16", None)]


def best_times(calls: dict[str, Callable[[], Any]], seconds: float = 2) -> dict[str, float]:
    """Calls too short for a turn of their own are repeated for a millisecond."""
    best, deadline, n_turns = dict.fromkeys(calls, float("inf")), time.perf_counter() + seconds, 0
    while (n_turns := n_turns + 1) <= 3 or time.perf_counter() < deadline:
        for name, call in calls.items():
            time.sleep(SETTLE)
            turn = time.perf_counter()
            while (start := time.perf_counter()) < turn + 1e-3:
                call()
                best[name] = min(best[name], time.perf_counter() - start)
    return best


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


def on_target(target: str, call: Callable[[], Any]) -> Any:
    with cpu.use_target(target):
        return call()


def rows_of(cases: list[Case], shape: tuple[int, int], targets: list[str]) -> Iterator[Row]:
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
            ours = {target: partial(on_target, target, product) for target in targets}
            peers = {name: partial(torch.nn.functional.linear, x.to(d.dtype), turned(d)) for name, d in dense.items()}
            with ExitStack() as stack:
                if blocks is not None and not case.backward:
                    peers["ggml"] = stack.enter_context(ggml.linear(x.float().numpy(), blocks, scheme, N_THREADS))
                for name, call in ours.items():
                    check(name, call(), x, turned(values), 0.012 if case.activations else 0.004)
                for name, call in peers.items():  # ggml quantizes the weight in its own way
                    check(name, call(), x, turned(w), 0.2 if name == "ggml" else 0.01)
                speeds = {name: 2e-9 * case.m * w.numel() / t for name, t in best_times(ours | peers).items()}

            against, goal = (case.against, case.target) if case.against in peers else ("torch bfloat16", None)
            kind = "backward" if case.backward else case.activations or "exact"
            for target in targets:
                name = f"{scheme}, M = {case.m}, {kind}, {target}"
                yield Row(name, speeds[target], {against: speeds[against]}, goal, {p: speeds[p] for p in peers})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=2, default=[16384, 8192], help="N, and K in multiples of 64")
    default_target = os.environ.get("NARROWFLOAT_CPU_TARGET") or cpu.targets()[-1]
    parser.add_argument("--targets", nargs="+", choices=cpu.targets(), default=[default_target])
    options = parser.parse_args()
    torch.set_num_threads(N_THREADS)
    torch.manual_seed(0)
    print(f"narrowfloat: {cpu.describe()}; torch {torch.__version__}")
    if not ggml.PACKAGE:
        print("llama-cpp-python is not installed, so the targets against ggml are not measured")
    for cases, (n, k) in ((CASES, options.shape), (SMALL_CASES, (576, 576))):
        print_table(f"A weight of {n}x{k}, GFLOP/s", list(rows_of(cases, (n, k), options.targets)))


if __name__ == "__main__":
    main()
