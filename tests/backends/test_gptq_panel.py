"""The kernels for GPTQ's loop over columns, against the reference."""

import numpy as np
import pytest
import torch

import narrowfloat as nf
from narrowfloat import backends
from narrowfloat.backends import cpu, reference
from narrowfloat.backends.interface import GptqPanel


def panel(element, size, n_blocks, n_candidates, n_rows):
    random, n_columns = np.random.default_rng(0), size * n_blocks
    weights = random.standard_normal((n_columns, n_rows), np.float32)
    weights[:, 0] = 0  # every candidate ties for this row
    adjusted = weights * random.uniform(0.9, 1.1, weights.shape).astype(np.float32)
    feedback = np.float32(0.1) * random.standard_normal((n_columns, n_columns), np.float32)
    np.fill_diagonal(feedback, random.uniform(0.5, 2, n_columns))
    feedback[np.tril_indices(n_columns, -1)] = np.nan
    candidates = (random.uniform(1, 4, (n_blocks, n_candidates, n_rows)) / element.max).astype(np.float32)
    return GptqPanel(weights, adjusted, feedback, candidates, element)


def run(backend, given):
    buffers = [torch.tensor(each, device=backend.device) if backend.name == "gpu" else each for each in given[:4]]
    results = backends.load(backend.name).gptq_panel(GptqPanel(*buffers, given.element))
    return [np.asarray(torch.as_tensor(each).cpu()) for each in results]


@pytest.mark.parametrize(
    "case",
    [
        (nf.float4_e2m1fn, 16, 3, 10, 21),
        (nf.float4_e2m1fn, 32, 2, 4, 16),
        (nf.float6_e3m2fn, 4, 3, 4, 1),
        (nf.float8_e4m3fn, 16, 2, 1, 7),
        (nf.float8_e5m2, 1, 5, 1, 33),
        pytest.param((nf.float4_e2m1fn, 16, 16, 10, 4099), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_the_same_values_and_choices_as_the_reference(fast, case):
    given = panel(*case)
    expected = reference.gptq_panel(given)
    assert case[3] == 1 or case[4] == 1 or len(np.unique(expected[1])) > 1
    for found, wanted in zip(run(fast, given), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("element", [each for each in nf.DTYPES.values() if each.signed], ids=str)
def test_without_feedback_it_rounds_to_nearest_even(backend, element):
    grid = np.array([element.value(code) for code in range(element.max_code + 1)], np.float32)
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, [3 * element.max]], dtype=np.float32)
    weights = np.stack([points, -points])
    given = GptqPanel(weights, weights, np.eye(2, dtype=np.float32), np.ones((1, 1, len(points)), np.float32), element)
    expected = weights.clip(-element.max, element.max).astype(element.numpy).astype(np.float32)
    np.testing.assert_array_equal(run(backend, given)[0], expected)


def test_the_extension_refuses_buffers_of_the_wrong_size():
    given = panel(nf.float4_e2m1fn, 16, 2, 2, 8)
    with pytest.raises(ValueError, match="feedback"):
        cpu.gptq_panel(given._replace(feedback=given.feedback[:-1]))
    with pytest.raises(ValueError, match="at most 32 columns"):
        cpu.gptq_panel(panel(nf.float4_e2m1fn, 64, 1, 1, 8))
