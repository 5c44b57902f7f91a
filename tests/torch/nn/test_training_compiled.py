"""`TrainingLinear` under `torch.compile(fullgraph=True)`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from training_oracle import assert_near, make, run, same


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("scheme", ["fp8_block", "mxfp4"])
def test_compiled_equals_eager(scheme):
    layer, *data = make(scheme, (3, 47), 131, 67)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        assert same(run(compiled, *data, seed=1), run(layer, *data, seed=1))


def test_any_batch_size_a_frozen_weight_and_inference():
    layer = make("nvfp4")[0]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (40, 77):
        _, x, gradient = make("nvfp4", (rows,))
        with torch.compiler.set_stance("default" if rows == 40 else "fail_on_recompile"):
            assert same(run(compiled, x, gradient, seed=1), run(layer, x, gradient, seed=1))
    layer.weight.requires_grad_(False)
    assert same(run(compiled, x, gradient, seed=1), run(layer, x, gradient, seed=1))
    with torch.no_grad():
        assert torch.equal(compiled(x), layer(x))


class Twice(torch.nn.Module):
    """Two GEMMs with equal operands, which a compiler would like to merge."""

    def __init__(self):
        super().__init__()
        self.first, self.second = make("nvfp4", bias=False)[0], make("nvfp4", bias=False)[0]

    def forward(self, x):
        return self.first(x) + checkpoint(self.second, x, use_reentrant=False)


def test_inductor_draws_fresh_noise_for_each_step_and_layer():
    model, data = Twice(), make("nvfp4")[1:]
    compiled = torch.compile(model, fullgraph=True)
    first, second, again = run(compiled, *data, seed=1), run(compiled, *data), run(compiled, *data, seed=1)
    assert same(first, again)
    assert [torch.equal(a, b) for a, b in zip(first, second, strict=True)] == [True, False, False, False]
    assert not torch.equal(first[2], first[3])
    assert_near(first, run(model, *data), 0.3)
