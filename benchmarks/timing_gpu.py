"""Times GPU work as medians of CUDA graph replays, over enough inputs to overflow the L2 cache."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

_L2_BYTES = 50 << 20


def random_inputs(rows: int, columns: int) -> list[torch.Tensor]:
    count = max(2, -(-8 * _L2_BYTES // (2 * rows * columns)))
    return [torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) for _ in range(count)]


def seconds_per_call(function: Callable[[Any], object], inputs: Sequence[Any], replays: int = 15) -> float:
    function(inputs[0])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    rounds = -(-8 // len(inputs))
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(rounds):
            kept = [function(x) for x in inputs]  # distinct outputs, so that none is rewritten while in the cache
        graph.capture_end()
    times = []
    for _ in range(replays + 2):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / (rounds * len(inputs)))
    del graph, kept
    torch.cuda.empty_cache()
    return statistics.median(times[2:])


def memory_ceiling() -> float:
    """Bytes per second, read and written, of torch's cast of 16384x16384 bfloat16 to float8_e4m3fn."""
    inputs = random_inputs(16384, 16384)
    return 3 * inputs[0].numel() / seconds_per_call(lambda x: x.to(torch.float8_e4m3fn), inputs)
