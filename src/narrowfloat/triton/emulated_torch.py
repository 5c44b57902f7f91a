"""Makes `torch._scaled_mm` and Inductor's kernels follow the emulation."""

import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from narrowfloat import torch_internals
from narrowfloat.errors import InvalidValueError
from narrowfloat.triton.emulated_casts import FIRST_NATIVE, current_capability

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def patch(undo: ExitStack) -> None:
    """Patches torch, and adds what reverses that to `undo`."""
    if torch.version.cuda is None:
        return
    # Inductor's worker processes would not have the patched Triton.
    undo.callback(torch_internals.compile_in_this_process_if(lambda: torch.cuda.is_available() and _is_emulated(None)))
    library = torch.library.Library("aten", "IMPL")
    undo.callback(torch_internals.destroy_library, library)
    for name in ("_scaled_mm", "_scaled_mm.out"):
        kernel = partial(_dispatch, torch.library.get_kernel(f"aten::{name}", "CUDA"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(name, kernel, "CUDA", with_keyset=True)


def _is_emulated(device: torch.device | None) -> bool:
    return current_capability(partial(torch.cuda.get_device_capability, device)) < FIRST_NATIVE


def _dispatch(original: Any, keys: Any, a: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    if not _is_emulated(a.device):
        return original.call_boxed(keys, a, *arguments, **keywords)
    out = keywords.pop("out", None)
    result = scaled_mm(a, *arguments, **keywords)
    return result if out is None else out.resize_(result.shape).copy_(result)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Computes `torch._scaled_mm` with per-tensor or per-row scales. The products are exact, and summed in float32."""
    is_whole = scale_a.numel() == scale_b.numel() == 1
    if a.ndim != 2 or b.ndim != 2 or a.dtype not in _FP8 or b.dtype not in _FP8:
        raise InvalidValueError(
            f"emulate_fp8: _scaled_mm got {a.dtype} {tuple(a.shape)} and {b.dtype} {tuple(b.shape)}",
            "pass matrices of float8_e4m3fn or float8_e5m2",
        )
    if not (is_whole or (scale_a.shape == (len(a), 1) and scale_b.shape == (1, b.shape[1]))):
        raise InvalidValueError(
            f"emulate_fp8: _scaled_mm got scales of the shapes {tuple(scale_a.shape)} and {tuple(scale_b.shape)}",
            "pass one scale for each operand, or [M, 1] and [1, N]. narrowfloat.linear takes block scales",
        )
    sums = torch.mm(a.half(), b.half(), out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()
    sums.mul_(scale_a.reshape(-1, 1)).mul_(scale_b.reshape(1, -1))
    if bias is not None:
        sums += bias
    if (dtype := out_dtype or a.dtype) in _FP8:
        limit = torch.finfo(dtype).max
        sums = (sums if scale_result is None else sums * scale_result).clamp_(-limit, limit)
    return sums.to(dtype)
