"""Loading code that runs on placeholders gives the weight that it would give on real tensors."""

import pytest
import torch

import narrowfloat as nf
from narrowfloat.torch.integrations.vllm.cutting import read_slot
from narrowfloat.torch.integrations.vllm.placeholders import Placeholder, Slot, Stored


def loaded(code, shape, scheme="nvfp4", stored_shape=(256, 256), **options):
    """Runs `code(parameter, tensor)` both ways, compares them, and returns whether the weight stayed packed."""
    value = nf.quantize(torch.randn(stored_shape, generator=torch.Generator().manual_seed(0)), scheme, **options)
    slot, expected = Slot("layer", shape), torch.full(shape, torch.nan)
    parameter = torch.nn.Parameter(Placeholder(slot, torch.float32, "cpu"), requires_grad=False)
    code(parameter.data, Placeholder(Stored("tensor", stored_shape, lambda: value), torch.float32, "cpu"))
    parts = [part for matrix in read_slot(slot, torch.float32) for part in matrix]
    code(expected, nf.dequantize(value))
    found = torch.cat([nf.dequantize(part) if isinstance(part, nf.Quantized) else part for part in parts])
    assert found.reshape(shape).equal(expected)
    return all(isinstance(part, nf.Quantized) for part in parts)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp6", "fp8_block", "fp8_row", "fp8_tensor"])
def test_a_rank_gets_its_rows_and_columns(scheme):
    assert loaded(lambda p, t: p.copy_(t.narrow(0, 96, 96)), (96, 256), scheme)
    assert loaded(lambda p, t: p.copy_(t.chunk(2, 1)[1]), (256, 128), scheme)
    assert loaded(lambda p, t: (p[:200].copy_(t[56:]), p[200:].fill_(0)), (256, 256), scheme)


def test_transposed_and_stacked_tensors_stay_packed():
    assert loaded(lambda p, t: p.copy_(t.t().contiguous()[:64]), (64, 256), axis=0)
    assert loaded(lambda p, t: p.copy_(t.mT[:, 32:].permute(0, 2, 1)), (3, 8, 32), stored_shape=(3, 8, 64))


def test_other_code_gets_the_values():
    assert not loaded(lambda p, t: p.copy_(t * 2), (256, 256))
    assert not loaded(lambda p, t: p.copy_(t.view(4, 2, 32, 256).transpose(0, 1).reshape(256, 256)), (256, 256))
    assert not loaded(lambda p, t: p.copy_(t[::2]), (128, 256))
    assert not loaded(lambda p, t: p.copy_(t.T), (256, 256))
    assert not loaded(lambda p, t: p.copy_(t), (256, 256), transform=nf.Hadamard(16))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda p, t: p.copy_(t[:, 8:136]), "columns 8 to 136 of tensor, which splits the blocks of 16"),
        (lambda p, t: p[:64].copy_(t[:64, :128]), "lacks rows 64 to 256 of layer"),
        (lambda p, t: p[:, :64].copy_(t[:, :64]), "whole rows"),
        (lambda p, t: (p.copy_(t[:, :128]), p[:8].zero_()), "once each"),
        (lambda p, t: p[::2].copy_(t[:128, :128]), "strides"),
        (lambda p, t: p.copy_(t[:, :128]).mul_(2), "changes it"),
        (lambda p, t: p.copy_(t[:, :128].mul_(2)), "changes it"),
        (lambda p, t: p.sum(), "reads it"),
    ],
)
def test_what_cannot_be_followed_is_refused(code, message):
    with pytest.raises(nf.Error, match=message):
        loaded(code, (256, 128))
