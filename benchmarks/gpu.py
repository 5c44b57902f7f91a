"""Casts, quantization and dequantization on a GPU, against the memory ceiling and compiled torchao.

    python benchmarks/gpu.py                              every table
    python benchmarks/gpu.py --shape 4096x4096 --no-peers
    TRITON_OVERRIDE_ARCH=sm80 python benchmarks/gpu.py    an A100's code path, on whatever GPU is here

The ceiling is torch's cast of 16384x16384 bfloat16 to float8_e4m3fn. GB/s counts each input and output byte once.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from report import CEILING, Row, print_table
from timing_gpu import memory_ceiling, random_inputs, seconds_per_call

import narrowfloat as nf

LARGE = (16384, 16384)
Function = Callable[[Any], Any]


def parts(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def decoded(result: Any) -> torch.Tensor:
    return (result if isinstance(result, torch.Tensor) else nf.dequantize(result))[:128].cpu()


def throughput(function: Function, inputs: list[Any]) -> tuple[float, int]:
    """GB/s and bytes, once the first rows of the result equal the CPU back end's."""
    results = parts(function(inputs[0]))
    expected = parts(function(inputs[0][:128].to("cpu")))
    if not all(torch.equal(decoded(a), decoded(b)) for a, b in zip(results, expected, strict=True)):
        raise SystemExit(f"{function} gave a wrong result")
    n_bytes = inputs[0].nbytes + sum(result.nbytes for result in results)
    return n_bytes / seconds_per_call(function, inputs) / 1e9, n_bytes


def given(scheme: str | nf.Scheme) -> dict[str, Any]:
    """Tensor-wide scales are given, so that one pass does."""
    if nf.scheme(scheme).tensor_scaled:
        return {"tensor_scale": torch.full((), 0.002)}
    return {"scales": torch.full((), 0.012)} if scheme == "fp8_tensor" else {}


def with_scales(function: Callable[..., Any], scheme: str | nf.Scheme, **options: Any) -> Function:
    on_host = given(scheme)
    on_gpu = {name: value.cuda() for name, value in on_host.items()}
    return lambda x: function(x, scheme, **options, **(on_gpu if x.is_cuda else on_host))


def torchao_peers() -> dict[str, Function]:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode as Mode
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    t, fp8, fp4 = given("nvfp4")["tensor_scale"].cuda(), torch.float8_e4m3fn, torch.float4_e2m1fn_x2
    eager: dict[str, Function] = {
        "quantize mxfp8": lambda x: to_mx(x, fp8, 32, Mode.FLOOR),
        "quantize mxfp4": lambda x: to_mx(x, fp4, 32, Mode.FLOOR),
        "quantize nvfp4": lambda x: nvfp4_quantize(x, 16, t),
        "quantize_both mxfp8": lambda x: [to_mx(side, fp8, 32, Mode.FLOOR) for side in (x, x.T.contiguous())],
        "quantize_both mxfp4": lambda x: [to_mx(side, fp4, 32, Mode.FLOOR) for side in (x, x.T.contiguous())],
    }
    peers = {case: torch.compile(function, dynamic=False) for case, function in eager.items()}
    decode = torch.compile(lambda data, scales: to_dtype(data, scales, fp4, 32, torch.bfloat16), dynamic=False)
    return peers | {"dequantize mxfp4": lambda q: decode(q.elements.data, q.scales.to_torch())}


def measure(shape: tuple[int, int], ceiling: float, peers: dict[str, Function], has_goals: bool) -> None:
    inputs, rows = random_inputs(*shape), []

    def add(case: str, function: Function, goals: dict[str, float], data: list[Any] = inputs, **marks: float) -> float:
        ours, n_bytes = throughput(function, data)
        theirs = {"torchao compiled": n_bytes / seconds_per_call(peers[case], data) / 1e9} if case in peers else {}
        job, _, what = case.partition(" ")
        what += f", {shape[0]}x{shape[1]}"
        rows.append(Row(job, what, "GB/s", ours, theirs, goals if has_goals else {}, ceiling, marks))
        return ours

    dtypes = ("float8_e4m3fn", "float8_e3m4", "float6_e2m3fn", "float4_e2m1fn")
    schemes = ("mxfp8", "mxfp6", "mxfp4", "nvfp4", "fp8_tensor", "fp8_row", "fp8_group", "fp8_block")
    for name in dtypes + schemes:
        narrow = partial(nf.cast, dtype=name) if name in dtypes else with_scales(nf.quantize, name)
        add(f"{'cast' if name in dtypes else 'quantize'} {name}", narrow, {CEILING: 0.9})
        add(f"dequantize {name}", partial(nf.dequantize, dtype="bfloat16"), {CEILING: 0.9}, [narrow(x) for x in inputs])

    for name in ("mxfp8", "mxfp4", "nvfp4", "fp8_group"):
        plain = add(f"quantize_both {name}", with_scales(nf.quantize_both, name), {CEILING: 0.95})
        for layout in ("cublas", "aiter") if nf.scheme(name).scale.is_narrow else ():
            both = with_scales(nf.quantize_both, name, layout=layout)
            add(f"quantize_both {name}, {layout}", both, {CEILING: 0.95, "plain": 0.9}, plain=plain)
    if shape == LARGE:
        add("quantize_both mxfp6", with_scales(nf.quantize_both, "mxfp6"), {CEILING: 0.75})
        add("quantize_both fp8_block", with_scales(nf.quantize_both, "fp8_block"), {})
        add("quantize_both nvfp4 16x16", with_scales(nf.quantize_both, replace(nf.nvfp4, block=(16, 16))), {})
        add("quantize_both nvfp4, Hadamard", with_scales(nf.quantize_both, "nvfp4", transform="hadamard"), {})
        stochastic = with_scales(nf.quantize_both, "mxfp4", rounding="stochastic", seed=1)
        add("quantize_both mxfp4, stochastic", stochastic, {CEILING: 0.6})
        add("quantize nvfp4, search", with_scales(nf.quantize, "nvfp4", scale_rule="search"), {})
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", action="append", help="such as 4096x4096; may be repeated")
    parser.add_argument("--no-peers", action="store_true", help="skip torchao, which takes minutes to compile")
    arguments = parser.parse_args()
    override = os.environ.get("TRITON_OVERRIDE_ARCH")
    ceiling = memory_ceiling() / 1e9
    for text in arguments.shape or ["16384x16384", "4096x4096", "8192x2880"]:
        rows, columns = map(int, text.split("x"))
        is_main = (rows, columns) == LARGE and not override
        measure((rows, columns), ceiling, torchao_peers() if is_main and not arguments.no_peers else {}, is_main)


if __name__ == "__main__":
    main()
