"""Compiles the device functions, the examples and the back end's kernels for one target, and prints what they use."""

import json
import math
import os
import re
import sys
from dataclasses import replace

import fp8_gemm
import offline
import rmsnorm_mxfp4
import torch
import user_kernels
from cuda_cases import weight_like

import narrowfloat as nf
from narrowfloat.backends.gpu.decoding import attention, gemv
from narrowfloat.backends.gpu.gemm.cuda import launch
from narrowfloat.backends.gpu.gemm.cuda.configs import Sm75MmaConfig, Sm90TmaConfig, Sm90WgmmaConfig
from narrowfloat.backends.gpu.quantize.gptq import gptq_panel
from narrowfloat.backends.gpu.runtime import nvrtc
from narrowfloat.backends.gpu.runtime.arguments import TORCH_TYPES, TYPES
from narrowfloat.backends.interface import GptqPanel


def stand_in(scheme, *leading):
    """Returns a weight with arbitrary bytes, without compiling anything."""
    shape = (*leading, 256, 256)
    elements = nf.Array.from_bytes(
        torch.empty(scheme.element.row_bytes(math.prod(shape)), dtype=torch.uint8), scheme.element, shape
    )
    scales = torch.empty(scheme.scales_shape(shape), dtype=getattr(torch, scheme.scale.name))
    return nf.Quantized(elements, scales, scheme, tensor_scale=1.0 if scheme.tensor_scaled else None)


def build_cuda_kernels(capability):
    configs = [Sm75MmaConfig(row_tiles=2, token_tiles=1, warps=8, grouped=True)]
    if capability == 90:
        configs.append(Sm90WgmmaConfig(tokens=64, stages=4, prefetch_depth=4, blocks_per_sm=1))
        configs.append(Sm90WgmmaConfig(tokens=16, stages=3, prefetch_depth=3, blocks_per_sm=2, grouped=True))
        configs.append(Sm90TmaConfig(row_tiles=2, token_tiles=2, row_warps=2, k_warps=4, blocks_per_sm=2))
    for scheme in (nf.mxfp4, nf.nvfp4, nf.fp8_row, nf.fp8_block):
        dtype = torch.float16 if scheme == nf.nvfp4 or capability < 80 else torch.bfloat16
        for config in configs:
            w = weight_like(scheme, 256, 4096 if isinstance(config, Sm90TmaConfig) else 4128)
            assert nvrtc.build(
                nvrtc.source_of(*launch.paths(config.files)), launch.macros(config, w, dtype), capability
            )


def build_decoding_kernels(capability):
    dtype = torch.float16 if capability < 80 else torch.bfloat16
    assert nvrtc.build(nvrtc.source_of(*attention.FILES), attention.macros(dtype, 96, 12), capability)
    for bits, scale, ending, experts in [
        (4, "float8_e4m3fn", gemv.Ending.GATE, 0),
        (4, "float8_e8m0fnu", gemv.Ending.ADD, 60),
        (8, "float32", gemv.Ending.GATE, 60),
        (16, "float32", gemv.Ending.STORE, 0),
    ]:
        types, top_k = (TYPES.index(scale), TORCH_TYPES[dtype]), 4 if experts else 1
        shape = gemv.Shape(bits, *types, 960, ending != gemv.Ending.ADD, ending, experts, top_k, 32)
        assert nvrtc.build(nvrtc.source_of(*gemv.FILES), shape.macros(), capability)


def main(target, is_whole):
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
    nf.quantize_both(halves, "mxfp8")
    gptq_panel(
        GptqPanel(floats[:32], floats[:32], floats[:4].view(32, 32), floats[:8].view(2, 4, 256), nf.float4_e2m1fn)
    )
    if is_whole:
        nf.quantize_both(halves, "mxfp4", layout="aiter")
        nf.quantize_both(halves[:40], "nvfp4", transform="hadamard", rounding="stochastic", seed=0)

    os.environ["NARROWFLOAT_GPU_KERNEL"] = "triton"
    rows = halves[:40]
    mx, nv, mx8 = (stand_in(scheme) for scheme in (nf.mxfp4, nf.nvfp4, nf.mxfp8))
    fp8 = stand_in(replace(nf.fp8_group, element=nf.hardware(target).e4m3))
    nf.grouped_linear(rows, stand_in(nf.mxfp4, 2), [0, 1, 40], floats[0])
    nf.matmul(rows.half(), nv)
    for label, (a, b) in {"fp8 x fp8": (fp8, fp8), "mx x mx": (mx8, mx), "nv x nv": (nv, nv)}.items():
        nf.linear(a, b)
        used[label] = nf.which_kernel(nf.linear, a, b)
    if target.startswith("sm_"):
        build_cuda_kernels(int(target.removeprefix("sm_")))
        build_decoding_kernels(int(target.removeprefix("sm_")))
    print(json.dumps(used))


if __name__ == "__main__":
    main(sys.argv[1], "--whole" in sys.argv)
