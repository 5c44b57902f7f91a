"""Products on a GPU, against humming-kernels, cuBLAS and the memory ceiling.

    python benchmarks/products_gpu.py
    python benchmarks/products_gpu.py --only nvfp4 --shape 8192x8192

Times are medians of CUDA graph replays that rotate through enough weights to overflow the L2 cache.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from report import BEST, CEILING, Row, print_table
from timing_gpu import memory_ceiling, seconds_per_call

import narrowfloat as nf

HUMMING = {
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "fp8_row": {"dtype": "float8e4m3"},
    "fp8_block": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
GOALS = {1: 1.1, 8: 1.1, 16: 0.95, 64: 0.85, 256: 0.95, 4096: 0.95}  # against humming, by M
SHAPES = ("8192x8192", "28672x8192", "4096x14336")
UNTUNED_SHAPES = ("17920x5120", "5376x21504")  # from Phi-4 and Gemma 3 27B. No heuristic was fitted to them.
ROTATED_BYTES = 1e9  # our kernel's cache hints would keep a useful share of a smaller set in L2


def random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def microseconds(function: Callable[[Any], object], weights: list[Any]) -> float:
    return seconds_per_call(function, weights, replays=7) * 1e6


def host_microseconds(function: Callable[[], object]) -> float:
    """The best of several runs too short to fill the launch queue."""
    times = []
    for _ in range(10):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            function()
        times.append((time.perf_counter() - start) * 1e4)
    return min(times)


def check(found: torch.Tensor, expected: torch.Tensor, tolerance: float = 6e-3) -> None:
    if not (found.float() - expected.float()).norm() < tolerance * expected.float().norm():
        raise SystemExit("a product is wrong")


def row(job: str, case: str, ours: float, peer: str, theirs: float, goal: float) -> Row:
    return Row(job, case, "µs", ours, {peer: theirs}, {BEST: goal})


def weight_only_row(scheme: str, name: str, m: int, ours: float, theirs: float, least: float) -> Row:
    """`least` is the time to move the bytes once. Within 85% of that, there is no more to ask of FP8."""
    ceiling = least if m <= 64 else None
    goals = {CEILING: 0.85} if ceiling and ceiling >= 0.85 * ours else {BEST: GOALS[m]}
    goals = {BEST: 1.25, CEILING: 0.9} if m <= 16 and "fp4" in scheme else goals
    job = "GEMM, M up to 16" if m <= 16 else "GEMM, M from 64"
    return Row(job, f"{name}, M = {m}", "µs", ours, {"humming": theirs}, goals, ceiling)


def humming_layer(scheme: str, w: torch.Tensor) -> Any:
    from humming.layer import HummingLayer

    layer = HummingLayer(shape_n=len(w), shape_k=w.shape[1], torch_dtype=w.dtype, weight_config=HUMMING[scheme]).cuda()
    layer.load_from_unquantized(w)
    layer.transform()
    return layer


def weight_only(scheme: str, n: int, k: int, ceiling: float, heights: list[int] | None) -> list[Row]:
    w = random(n, k)
    weights = [nf.quantize(w, scheme)]
    weights += [nf.quantize(w, scheme) for _ in range(int(ROTATED_BYTES // weights[0].nbytes) or 1)]
    layers, expanded, rows = [humming_layer(scheme, w) for _ in weights], nf.dequantize(weights[0], w.dtype), []
    name = f"{scheme} {n}x{k}"
    for m in heights or GOALS:
        x = random(m, k)
        check(nf.linear(x, weights[0]), x @ expanded.T)
        check(layers[0](x), x @ w.T, tolerance=0.2)  # it quantizes by its own rule
        ours = microseconds(partial(nf.linear, x), weights)
        theirs = microseconds(lambda layer, x=x: layer(x), layers)
        least = (weights[0].nbytes + 2 * m * (n + k)) / ceiling * 1e6
        rows.append(weight_only_row(scheme, name, m, ours, theirs, least))
    if heights:
        return rows

    x, g, plain = random(4096, k), random(4096, n), [expanded, w]
    ours, theirs = (
        host_microseconds(partial(nf.linear, x[:1], weights[0])),
        host_microseconds(partial(layers[0], x[:1])),
    )
    rows.append(row("launch", f"{name}, host time", ours, "humming", theirs, 1 / 0.7))
    check(nf.matmul(g, weights[0]), g @ expanded)
    ours, theirs = microseconds(partial(nf.matmul, g), weights), microseconds(partial(torch.mm, g), plain)
    rows.append(row("backward", f"{name}, M = 4096", ours, "bfloat16", theirs, 0.85))
    if scheme == "mxfp4":
        rounded = partial(nf.linear, x, activations="fp8_row")
        check(rounded(weights[0]), nf.dequantize(nf.quantize(x, "fp8_row"), x.dtype) @ expanded.T)
        theirs = microseconds(partial(torch.nn.functional.linear, x), plain)
        rows.append(
            row("FP8 GEMM", f"{name}, FP8 activations", microseconds(rounded, weights), "bfloat16", theirs, 1.2)
        )
    return rows


def fp8_by_fp8() -> list[Row]:
    rows = []
    for left, right in (("fp8_tensor", "fp8_tensor"), ("fp8_row", "fp8_row"), ("fp8_group", "fp8_block")):
        a, b = nf.quantize(random(8192, 8192), left), nf.quantize(random(8192, 8192), right)
        operands = a.elements.to_torch(), b.elements.to_torch().T, a.scales.T.contiguous().T, b.scales.T
        ours = partial(nf.linear, a, b, out_dtype="bfloat16")
        theirs = partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16)
        check(ours(), nf.dequantize(a, "bfloat16") @ nf.dequantize(b, "bfloat16").T)
        # In turns, because the clock drops as the GPU warms up.
        times = [microseconds(lambda _, f=f: f(), [None]) for f in (ours, theirs, theirs, ours)]
        rows.append(row("FP8 GEMM", f"{left} by {right}, 8192^3", min(times[::3]), "_scaled_mm", min(times[1:3]), 0.97))
    return rows


def experts() -> list[Row]:
    rows = []
    for n, k in ((5760, 2880), (2880, 2880)):
        w = nf.quantize(random(32, n, k), "mxfp4")
        expanded = nf.dequantize(w, "bfloat16").mT
        for m, target in ((4, 2), (4096, 0.7)):
            x, routes = random(m, k), []
            for order in torch.randperm(32, device="cuda").view(8, 4):  # 4 rows take turns through all the experts
                chosen = order if m == 4 else torch.randint(32, (m,), device="cuda")
                offsets = torch.nn.functional.pad(chosen.bincount(minlength=32).cumsum(0), (1, 0)).int()
                routes.append((offsets, offsets[1:].clone()))
            ours = lambda route, x=x, w=w: nf.grouped_linear(x, w, route[0])  # noqa: E731
            theirs = lambda route, x=x, w=expanded: torch._grouped_mm(x, w, offs=route[1])  # noqa: E731
            check(ours(routes[0]), theirs(routes[0]))
            times = microseconds(ours, routes), "_grouped_mm", microseconds(theirs, routes)
            rows.append(row("experts", f"32 of mxfp4 {n}x{k}, {m} rows", *times, target))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=[*HUMMING, "fp8", "experts"])
    parser.add_argument("--shape", action="append", help="N x K, such as 8192x8192")
    parser.add_argument("--rows", action="append", type=int, choices=GOALS, help="times only the GEMMs with this M")
    arguments = parser.parse_args()
    shapes = [tuple(map(int, text.split("x"))) for text in arguments.shape or SHAPES + UNTUNED_SHAPES]
    ceiling = memory_ceiling()
    for part in arguments.only or [*HUMMING, "fp8", "experts"]:
        if part in HUMMING:
            rows = [each for n, k in shapes for each in weight_only(part, n, k, ceiling, arguments.rows)]
        else:
            rows = fp8_by_fp8() if part == "fp8" else experts()
        print_table(rows)


if __name__ == "__main__":
    main()
