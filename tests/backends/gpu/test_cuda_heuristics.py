"""Whatever shape is chosen for a CUDA kernel is one that an H100 can launch."""

import itertools
from dataclasses import replace

import pytest
from cuda_cases import weight_like

import narrowfloat as nf
from narrowfloat.backends.gpu.gemm.cuda.configs import FewRows, Staged
from narrowfloat.backends.gpu.gemm.cuda.heuristics import choose_shape
from narrowfloat.backends.gpu.runtime.launch import Target

SCHEMES = ["mxfp4", "nvfp4", "fp8_tensor", "fp8_row", "fp8_group", "fp8_block", replace(nf.nvfp4, block=(16, 16))]
ROWS = (1, 100, 1024, 2112, 2113, 4096, 5120, 8192, 14336, 128256)
BATCHES = (*range(1, 66), 128, 129, 512, 3000)


@pytest.mark.parametrize("processors", [60, 114, 132])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_choice_fits_the_hardware(scheme, processors):
    target, labels = Target("sm_90", 0, processors, 90), set()
    for n, k, m, half in itertools.product(ROWS, (32, 512, 2880, 14336), BATCHES, (False, True)):
        w = weight_like(scheme, n, k)
        if (shape := choose_shape(w, m, half, False, True, target)) is None:
            continue
        labels.add(shape.label)
        grid = shape.grids(m, w)[-1]
        assert grid.threads <= 1024 and 1 <= grid.blocks[2] <= 8
        assert isinstance(shape, FewRows) or shape.resident * (grid.shared_bytes + 3072) <= 228 * 1024
        if isinstance(shape, Staged):
            sums = 4 * shape.k_warps * 8 * shape.token_tiles * (16 * shape.tiles * shape.row_warps + 4)
            assert shape.macros(w)["STAGES"] >= 2 and sums <= grid.shared_bytes, (shape, w)
    assert len(labels) == 3
