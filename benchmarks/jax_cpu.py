"""The speed of calls under `jax.jit` on the CPU, against the same calls outside it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from report import Row, print_table
from timing_cpu import best_times

import narrowfloat as nf

SIZE = 4096
SCHEMES = ("nvfp4", "mxfp4", "mxfp8", "fp8_row")


def row(job: str, case: str, function: Callable[..., Any], *arguments: Any) -> Row:
    calls = {"jitted": jax.jit(function), "eager": function}
    for ours, expected in zip(*(jax.tree.leaves(call(*arguments)) for call in calls.values()), strict=True):
        assert np.array_equal(ours, expected), f"{job} of {case} differs under jit"
    took = best_times({name: lambda f=f: jax.block_until_ready(f(*arguments)) for name, f in calls.items()})
    return Row(job, case, "ms", 1e3 * took["jitted"], {"eager": 1e3 * took["eager"]}, {"eager": 0.7})


def rows() -> Iterator[Row]:
    x = jax.numpy.asarray(np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32))
    for scheme in SCHEMES:
        yield row("jitted quantize", f"{scheme}, {SIZE}x{SIZE}", partial(nf.quantize, scheme=scheme), x)
        w = jax.device_put(nf.quantize(x, scheme))
        for n_rows in (1, 256):
            yield row("jitted linear", f"{scheme}, {n_rows}x{SIZE}x{SIZE}", nf.linear, x[:n_rows], w)


if __name__ == "__main__":
    print_table(rows())
