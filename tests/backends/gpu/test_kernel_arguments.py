"""The host packs each kernel parameter at the offset where the CUDA compiler expects it."""

import pytest
import torch
from cuda_cases import weight_like

from narrowfloat.backends.gpu.gemm.cuda import launch
from narrowfloat.backends.gpu.gemm.cuda.configs import Sm90TmaConfig
from narrowfloat.backends.gpu.gemm.cuda.parameters import Arguments, TensorMaps
from narrowfloat.backends.gpu.runtime import nvrtc
from narrowfloat.backends.gpu.runtime.arguments import descriptor_slice, pack, scalar_index


def test_fields_are_packed_where_their_names_say():
    maps = TensorMaps(codes=(101,) * 16, scales=(102,) * 16, x=(103,) * 16)
    words = pack(arguments := Arguments(*range(1, len(Arguments._fields) + 1)), maps)
    assert all(words[scalar_index(Arguments, name)] == value for name, value in arguments._asdict().items())
    for name, descriptor in maps._asdict().items():
        assert tuple(words[descriptor_slice(Arguments, TensorMaps, name)]) == descriptor


@pytest.mark.skipif(not nvrtc.is_available(), reason="needs NVRTC")
def test_the_structs_have_the_packed_sizes():
    config = Sm90TmaConfig(row_tiles=1, token_tiles=1, row_warps=2, k_warps=4, blocks_per_sm=1)
    checks = (
        f"static_assert(sizeof(Arguments) == {8 * len(Arguments._fields)});"
        f"static_assert(sizeof(Parameters) == {8 * descriptor_slice(Arguments, TensorMaps, 'x').stop});"
    )
    macros = launch.macros(config, weight_like("mxfp4", 256, 4096), torch.bfloat16)
    assert nvrtc.build(nvrtc.source_of(*launch.paths(config.files)) + checks, macros, 90, as_ptx=True)
