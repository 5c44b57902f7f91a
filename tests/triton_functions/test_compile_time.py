"""The private names of Triton that `narrowfloat.triton.compile_time` relies on."""

import pytest
import torch
import triton
import triton.language as tl

from narrowfloat.triton import compile_time
from narrowfloat.triton.compile_time import architecture, is_nvidia_at_least

pytestmark = pytest.mark.triton


@triton.jit
def _store_whether_nvidia(out):
    tl.store(out, 1 if is_nvidia_at_least(architecture(), 0) else 0)


def test_a_kernel_sees_its_architecture(device):
    out = torch.full((1,), -1, dtype=torch.int32, device=device)
    _store_whether_nvidia[(1,)](out)
    assert out.item() == (device == "cuda" and not torch.version.hip)


def test_the_cache_key_covers_the_function_and_the_sources_it_may_call(monkeypatch):
    key = is_nvidia_at_least.cache_key
    assert key != compile_time.rounding_mode.cache_key
    monkeypatch.setattr(compile_time, "_SOURCES_DIGEST", "edited")
    assert key != is_nvidia_at_least.cache_key
