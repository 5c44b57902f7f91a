"""An ordinary Triton GEMM on E4M3 under `emulate_fp8`, against the same kernel on float16. Both are sm_80 code.

    python benchmarks/emulation_gpu.py

Each side gets the fastest of the same tiles, as autotuning would give it.
"""

import os

os.environ["TRITON_OVERRIDE_ARCH"] = "sm80"

import torch
import triton
import triton.language as tl
from report import Row, print_table
from timing_gpu import seconds_per_call

import narrowfloat.triton

TILES = [  # rows, columns, depth, warps, stages
    (128, 128, 64, 4, 3),
    (128, 128, 128, 4, 3),
    (128, 256, 64, 8, 3),
    (256, 128, 64, 8, 3),
    (128, 128, 32, 4, 4),
]


@triton.jit
def gemm(a, b, out, size: tl.constexpr, height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr):
    rows, columns = tl.program_id(0) * height + tl.arange(0, height), tl.program_id(1) * width + tl.arange(0, width)
    a += rows[:, None] * size + tl.arange(0, depth)[None, :]
    b += columns[None, :] * size + tl.arange(0, depth)[:, None]
    sums = tl.zeros((height, width), tl.float32)
    for start in range(0, size, depth):
        sums = tl.dot(tl.load(a + start), tl.load(b + start), sums)
    tl.store(out + rows[:, None] * size + columns[None, :], sums.to(tl.float16))


def teraflops(a: torch.Tensor, b: torch.Tensor) -> float:
    size, expected, times = len(a), a.half() @ b.half().T, []
    out = torch.empty_like(expected)
    for tile in TILES:

        def launch(_: object, tile: tuple[int, ...] = tile) -> None:
            gemm[size // tile[0], size // tile[1]](a, b, out, size, *tile[:3], num_warps=tile[3], num_stages=tile[4])

        out.zero_()
        times.append(seconds_per_call(launch, [None], replays=5))
        torch.testing.assert_close(out, expected, rtol=2e-3, atol=0.1)
    return 2e-12 * size**3 / min(times)


def main() -> None:
    a, b = torch.randn(2, 4096, 4096, device="cuda").to(torch.float8_e4m3fn)
    with narrowfloat.triton.emulate_fp8():
        ours, peers = teraflops(a, b), {"float16": teraflops(a.half(), b.half())}
    print_table([Row("emulation", "E4M3 GEMM as sm_80, 4096x4096x4096", "TFLOP/s", ours, peers, {"float16": 0.7})])


if __name__ == "__main__":
    main()
