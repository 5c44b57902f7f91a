"""GPTQ on one matrix, against the algorithm as its paper states it."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import narrowfloat as nf
from narrowfloat.torch.calibration import gptq
from narrowfloat.torch.calibration.gptq import Factor, kernel_block, round_with_feedback
from narrowfloat.torch.calibration.statistics import InputStatistics

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SCHEMES = [scheme for scheme in nf.SCHEMES.values() if not scheme.signed_scales]
SCHEMES += [replace(nf.fp8_row, scale="bfloat16"), replace(nf.nvfp4, block=(16, 16)), replace(nf.mxfp4, block=(1, 24))]


def moments(size, seed, device="cpu"):
    """Returns the second moments of strongly correlated vectors."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(4 * size, size, generator=generator) * torch.logspace(0, -2, size)
    x = x @ torch.randn(size, size, generator=generator)
    return (x.T @ x / x.square().sum(0).mean()).to(device)


def weight(rows, columns, device="cpu"):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(1)).to(device)


def factor(hessian, scheme):
    return Factor.of(hessian, torch.full_like(hessian[0], 0.01), kernel_block(scheme))


def loss(w, q, hessian, fisher=None):
    error = w - nf.dequantize(q)
    return float(torch.trace((error if fisher is None else fisher @ error) @ hessian @ error.T))


def textbook_gptq(w, hessian, scales):
    upper = np.linalg.cholesky(np.linalg.inv(hessian)).T
    w, rounded = w.copy(), np.empty_like(w)
    for j in range(w.shape[1]):
        rounded[:, j] = (w[:, j] / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64) * scales
        w[:, j:] -= np.outer((w[:, j] - rounded[:, j]) / upper[j, j], upper[j, j:])
    return rounded


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_gptq(device):
    scheme = replace(nf.fp8_row, element="e2m1")
    w, hessian = weight(40, 272, device), moments(272, 0, device)
    nearest, factored = nf.quantize(w, scheme), factor(hessian, scheme)
    found = nf.dequantize(round_with_feedback(w, factored, nearest))[:, factored.order].cpu().numpy()
    ordered = (hessian.double() + 0.01 * torch.eye(272, device=device))[factored.order][:, factored.order]
    inputs = (each.double().cpu().numpy() for each in (w[:, factored.order], ordered, nearest.scales[:, 0]))
    # Once float32 rounds one element of a row the other way, the rest of that row differs too.
    assert np.isclose(found, textbook_gptq(*inputs), rtol=1e-5).all(1).sum() >= 36


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_scheme_keeps_its_format_and_loses_much_less(scheme, device):
    w, hessian = weight(137, 150, device), moments(150, 0, device)  # no block divides these
    nearest = nf.quantize(w, scheme)
    q = round_with_feedback(w, factor(hessian, scheme), nearest)
    assert (q.scheme, q.shape, q.scales.shape) == (scheme, nearest.shape, nearest.scales.shape)
    assert q.tensor_scale == nearest.tensor_scale
    assert loss(w, q, hessian) < 0.4 * loss(w, nearest, hessian)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", [nf.nvfp4, nf.fp8_row], ids=str)
def test_rows_make_up_for_each_other(scheme, device):
    w, hessian = weight(72, 64, device), moments(64, 0, device)
    tiles = torch.stack([moments(36, seed, device) for seed in (2, 3)])
    nearest, factored, fisher = nf.quantize(w, scheme), factor(hessian, scheme), torch.block_diag(*tiles)
    with_rows, without = (round_with_feedback(w, factored, nearest, each) for each in (tiles, None))
    assert loss(w, with_rows, hessian, fisher) < 0.6 * loss(w, without, hessian, fisher)


@pytest.mark.parametrize("device", DEVICES)
def test_a_wide_matrix_is_cut_more_coarsely(device, monkeypatch):
    w, hessian, tiles = weight(72, 600, device), moments(600, 0, device), moments(72, 2, device)[None]
    arguments = w, factor(hessian, nf.nvfp4), nf.quantize(w, "nvfp4"), tiles
    fine = loss(w, round_with_feedback(*arguments), hessian, tiles[0])
    monkeypatch.setattr(gptq, "_WIDE", 600)
    assert fine < loss(w, round_with_feedback(*arguments), hessian, tiles[0]) < 2 * fine


def test_solve_inverts_the_damped_hessian():
    hessian, right = moments(50, 0), weight(50, 3)
    expected = torch.linalg.solve(hessian.double() + 0.01 * torch.eye(50), right.double())
    torch.testing.assert_close(factor(hessian, nf.nvfp4).solve(right).double(), expected, rtol=1e-2, atol=1e-2)


def test_the_sums_are_those_of_the_weighted_tokens():
    x, importance = weight(300, 900), weight(300, 1).abs()
    statistics = InputStatistics("layer", 900, x.device)
    for rows in (slice(100), slice(100, None)):
        statistics.add(x[rows], x[rows, :5], importance[rows])
    statistics.finish()
    expected = (x * importance.square()).T @ x
    torch.testing.assert_close(statistics.hessian, expected / expected.diag().mean())
    torch.testing.assert_close(statistics.drift, statistics.hessian[:, :5])


@pytest.mark.parametrize("scheme", [nf.nvfp4, nf.mxfp4, nf.fp8_row], ids=str)
def test_a_singular_hessian_and_rows_of_zeros(scheme):
    w, x = weight(8, 64), weight(1, 64).repeat(50_000, 1) * 1e6
    x[:, :20], w[0] = 0, 0
    statistics = InputStatistics("layer", 64, x.device)
    statistics.add(x)
    statistics.finish()
    nearest = nf.quantize(w, scheme)
    q = statistics.fit(w, None, nearest, None)
    assert not nf.dequantize(q)[0].any()
    assert loss(w, q, statistics.hessian) < loss(w, nearest, statistics.hessian)
    assert loss(w, q, torch.eye(64)) < 3 * loss(w, nearest, torch.eye(64))
