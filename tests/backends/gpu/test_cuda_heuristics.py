"""Every config that the heuristics choose for a CUDA kernel is one that an H100 can launch."""

import itertools
from dataclasses import replace

import pytest
from cuda_cases import weight_like

import narrowfloat as nf
from narrowfloat.backends.gpu.gemm.cuda.configs import Sm75MmaConfig, Sm90TmaConfig
from narrowfloat.backends.gpu.gemm.cuda.heuristics import choose_config
from narrowfloat.backends.gpu.runtime.device import Target

SCHEMES = ["mxfp4", "nvfp4", "fp8_tensor", "fp8_row", "fp8_group", "fp8_block", replace(nf.nvfp4, block=(16, 16))]
ROWS = (1, 100, 1024, 2112, 2113, 4096, 5120, 8192, 14336, 128256)
BATCHES = (*range(1, 66), 128, 129, 512, 3000)


@pytest.mark.parametrize("n_sms", [60, 114, 132])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_choice_fits_the_hardware(scheme, n_sms):
    target, labels = Target("sm_90", 0, n_sms, 90), set()
    for n, k, m, x_is_fp16 in itertools.product(ROWS, (32, 512, 2880, 14336), BATCHES, (False, True)):
        w = weight_like(scheme, n, k)
        if (config := choose_config(w, m, x_is_fp16, False, True, target)) is None:
            continue
        labels.add(config.label)
        grid = config.grids(m, w)[-1]
        assert grid.threads <= 1024 and 1 <= grid.blocks[2] <= 8
        assert isinstance(config, Sm75MmaConfig) or config.blocks_per_sm * (grid.shared_bytes + 3072) <= 228 * 1024
        if isinstance(config, Sm90TmaConfig):
            sums = 4 * config.k_warps * 8 * config.token_tiles * (16 * config.row_tiles * config.row_warps + 4)
            assert config.macros(w)["STAGES"] >= 2 and sums <= grid.shared_bytes, (config, w)
    assert len(labels) == 3
