"""Compiles the device functions, the examples and the back end's kernels for one target, and prints what they use."""

import json
import re
import sys

import fp8_gemm
import offline
import rmsnorm_mxfp4
import torch
import user_kernels

import narrowfloat as nf


def main(target):
    compiled = offline.compile_instead_of_running(target)
    floats, stored, t = torch.empty(256, 256), torch.empty(256, dtype=torch.uint8), torch.ones(())
    halves, used = floats.bfloat16(), {}

    def note(label):
        assembly = compiled[-1].asm
        assert assembly.get("cubin") or assembly["hsaco"]
        text = assembly.get("ptx") or assembly["amdgcn"]
        used[label] = sorted(set(re.findall(r"cvt\.rn\.satfinite\.\w+|v_cvt_\w*pk_[bf][fp]8_f32|mma\.sync", text)))

    for name, dtype in nf.DTYPES.items():
        user_kernels.round_trip[(1,)](floats, stored, stored, floats, 0, name, dtype.bits, "nearest_even", 256)
        note(name)
    user_kernels.round_trip[(1,)](floats.double(), stored, stored, floats, 0, "e3m2", 6, "stochastic", 256)
    user_kernels.quantize_tile[(1,)](halves, stored, stored, floats, t, "nvfp4", "four_over_six", 4, 128)
    user_kernels.scales_from_maxima[(1,)](floats, floats, floats, None, "fp8_row", None, 256)
    user_kernels.rotate[(1,)](floats, floats, 5, 256)
    rmsnorm_mxfp4.rmsnorm_mxfp4(halves, floats[0])
    fp8_gemm.fp8_gemm(*[nf.quantize(halves, "fp8_row")] * 2)
    note("gemm")

    nf.dequantize(nf.cast(floats[:3, :5], "e2m3", rounding="up").unpack().pack(), "float16")
    nf.dequantize(nf.quantize(halves, "amxfp4"), "bfloat16")
    nf.quantize_both(halves, "mxfp4", layout="aiter")
    nf.quantize_both(halves, "mxfp8")
    nf.quantize_both(halves[:40], "nvfp4", transform="hadamard", rounding="stochastic", seed=0)
    print(json.dumps(used))


if __name__ == "__main__":
    main(sys.argv[1])
