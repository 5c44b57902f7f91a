"""A tiled FP8 GEMM with float32 sums, for GPUs on which Triton refuses float8_e4m3fn, such as the A100 and RTX 3090.

The operands are loaded as bytes and decoded in registers. Every e4m3fn value is exactly a float16, so the tensor
cores multiply them without error.
"""

import torch
import triton
import triton.language as tl

import narrowfloat as nf
import narrowfloat.triton as nt


@triton.jit
def fp8_gemm_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    out: tl.tensor,
    m: int,
    n: int,
    K: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, DEPTH):
        p = start + tl.arange(0, DEPTH)
        a_codes = tl.load(a + i * K + p[None, :], mask=(i < m) & (p[None, :] < K), other=0)
        b_codes = tl.load(b + j * K + p[:, None], mask=(j < n) & (p[:, None] < K), other=0)
        a_values = nt.decode(a_codes, "float8_e4m3fn").to(tl.float16)
        b_values = nt.decode(b_codes, "float8_e4m3fn").to(tl.float16)
        sums = tl.dot(a_values, b_values, sums)
    sums = sums * tl.load(a_scales + i, mask=i < m) * tl.load(b_scales + j, mask=j < n)
    tl.store(out + i * n + j, sums, mask=(i < m) & (j < n))


def fp8_gemm(a: nf.Quantized, b: nf.Quantized) -> torch.Tensor:
    """`a @ b.T` in float32, for `a` [M, K] and `b` [N, K] in the fp8_row scheme."""
    (m, k), (n, b_k) = a.shape, b.shape
    if k != b_k or any(q.scheme != nf.fp8_row or q.axis != -1 or q.transform for q in (a, b)):
        raise ValueError(f"fp8_gemm: cannot multiply {a} by {b}; both must be fp8_row, with rows of one length")
    a_bytes, b_bytes = (q.elements.to_torch().view(torch.uint8).contiguous() for q in (a, b))
    out = a.scales.new_empty((m, n))
    grid = triton.cdiv(m, 64), triton.cdiv(n, 64)
    fp8_gemm_kernel[grid](a_bytes, a.scales.contiguous(), b_bytes, b.scales.contiguous(), out, m, n, k, 64, 64)
    return out


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"  # on the CPU, set TRITON_INTERPRET=1
    a, b = (nf.quantize(torch.randn(rows, 200, device=device), "fp8_row") for rows in (70, 130))
    exact = nf.dequantize(a, "float64") @ nf.dequantize(b, "float64").T
    print(f"largest error against float64: {(fp8_gemm(a, b) - exact).abs().max():.2g}")


if __name__ == "__main__":
    main()
