"""RMSNorm fused with MXFP4 quantization: one read of the activations, and a quarter as many bytes written."""

import torch
import triton
import triton.language as tl

import narrowfloat as nf
import narrowfloat.triton as nt
from narrowfloat.testing import assert_close


@triton.jit
def rmsnorm_mxfp4_kernel(
    x: tl.tensor, weight: tl.tensor, elements: tl.tensor, scales: tl.tensor, n: int, eps: float, WIDTH: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + row * n + column, mask=column < n, other=0.0).to(tl.float32)
    gain = tl.load(weight + column, mask=column < n, other=0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values) / n + eps) * gain

    codes, block_scales = nt.quantize(normed, "mxfp4")

    byte, n_bytes = tl.arange(0, WIDTH // 2)[None, :], tl.cdiv(n, 2)
    tl.store(elements + row * n_bytes + byte, nt.pack(codes, "float4_e2m1fn"), mask=byte < n_bytes)
    block, n_blocks = tl.arange(0, WIDTH // 32)[None, :], tl.cdiv(n, 32)
    tl.store(scales + row * n_blocks + block, block_scales, mask=block < n_blocks)


def rmsnorm_mxfp4(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> nf.Quantized:
    rows, n = x.shape
    if n % 2:
        raise ValueError(f"rmsnorm_mxfp4: rows of {n} values end mid-byte; pad them to an even length")
    elements = x.new_empty((rows, n // 2), dtype=torch.uint8)
    scales = x.new_empty(nf.mxfp4.scales_shape((rows, n)), dtype=torch.uint8)
    width = max(triton.next_power_of_2(n), 32)
    rmsnorm_mxfp4_kernel[(rows,)](x.contiguous(), weight.contiguous(), elements, scales, n, eps, width)
    return nf.Quantized(
        nf.Array.from_bytes(elements, "float4_e2m1fn", (rows, n)),
        nf.Array.from_bytes(scales, "float8_e8m0fnu", scales.shape),
        "mxfp4",
    )


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"  # on the CPU, set TRITON_INTERPRET=1
    x, weight = torch.randn(16, 2880, device=device), torch.randn(2880, device=device)
    q = rmsnorm_mxfp4(x, weight)
    assert_close(q, torch.nn.functional.rms_norm(x, (2880,), weight, 1e-6), rtol=1e-5)
    print(q, "matches torch's RMSNorm, quantized")


if __name__ == "__main__":
    main()
