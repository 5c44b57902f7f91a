"""The vLLM plug-in's linear layer against a bare `nf.linear` on the same values as one weight.

    python benchmarks/serving_gpu.py

The shapes are Llama 3 8B's, in NVFP4. Checkpoints that are made for servers give q, k and v one tensor scale, and the
last case gives each its own. Times are medians of CUDA graph replays, which is how vLLM runs these batch sizes.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from report import Row, print_table
from timing_gpu import seconds_per_call

import narrowfloat as nf
from narrowfloat.torch.integrations.vllm.layers import fused_linear

COPIES = 12  # of each weight, so that they overflow the L2 cache


def measure(device: str, width: int, batches: Sequence[int], timer: Callable[..., float]) -> Iterator[Row]:
    qkv = [width, width // 4, width // 4]
    for case, heights in {"o": [width], "q/k/v": qkv, "q/k/v, three tensor scales": qkv}.items():
        values = torch.randn(sum(heights), width, device=device, dtype=torch.bfloat16) / width**0.5
        whole = nf.quantize(values, "nvfp4")
        shared = None if "three" in case else whole.tensor_scale
        parts = [nf.quantize(each, "nvfp4", tensor_scale=shared) for each in values.split(heights)]
        layer, expanded = fused_linear(parts, torch.bfloat16), torch.cat([nf.dequantize(each) for each in parts])
        layers = [deepcopy(layer) for _ in range(COPIES)]
        weights = [whole.to_torch(copy=True) for _ in range(COPIES)]
        for rows in batches:
            x = torch.randn(rows, width, device=device, dtype=torch.bfloat16)
            torch.testing.assert_close(layer(x).float(), x.float() @ expanded.T, rtol=0.02, atol=0.03)
            ours, bare = timer(partial(_call, x), layers), timer(partial(nf.linear, x), weights)
            yield Row("vLLM layer", f"{case}, {rows} rows", "µs", ours * 1e6, {"nf.linear": bare * 1e6}, _GOAL)


_GOAL = {"nf.linear": 0.95}


def _call(x: torch.Tensor, layer: Any) -> torch.Tensor:
    return layer.forward(x)


if __name__ == "__main__":
    with torch.no_grad():
        print_table(measure("cuda", 4096, (1, 16, 64, 256), seconds_per_call))
