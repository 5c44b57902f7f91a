"""A caller's tensors and `Quantized` values stay as they were."""

import gc
import weakref

import pytest
import torch
from pretrained_support import quantized

import narrowfloat as nf
import narrowfloat.torch as nft


def weight(scheme="nvfp4"):
    return nf.quantize(torch.randn(8, 32), scheme)


CALLS = {
    "cast": lambda w, b, t, i: nf.cast(w, "e2m1"),
    "seed": lambda w, b, t, i: nf.cast(w, "e2m1", rounding="stochastic", seed=i[:1]),
    "quantize": lambda w, b, t, i: nf.quantize(w, "nvfp4", tensor_scale=t),
    "quantize_both": lambda w, b, t, i: nf.quantize_both(w.T, "mxfp8"),
    "given scales": lambda w, b, t, i: nf.quantize(w, "fp8_tensor", scales=t),
    "given scales, no values": lambda w, b, t, i: nf.quantize(w.float().numpy(force=True)[:0], "fp8_tensor", scales=t),
    "tensor_scale": lambda w, b, t, i: nf.tensor_scale([w], "nvfp4"),
    "dequantize": lambda w, b, t, i: nf.dequantize(w.view(torch.float8_e4m3fn)),
    "from_codes": lambda w, b, t, i: nf.Array.from_codes(i, "e2m1"),
    "tobytes": lambda w, b, t, i: nf.asarray(w.view(torch.float8_e4m3fn)).tobytes(),
    "compare": lambda w, b, t, i: nf.cast([1.0], "e2m1") == w,
    "linear": lambda w, b, t, i: nf.linear(w, weight(), b),
    "ordinary weight": lambda w, b, t, i: nf.linear(w, w, b),
    "matmul": lambda w, b, t, i: nf.matmul(weight(), w.T),
    "grouped_linear": lambda w, b, t, i: nf.grouped_linear(w, nf.quantize(w[None], "mxfp4"), i, b),
    "save": lambda w, b, t, i: nf.save("file.safetensors", {"w": w}),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", CALLS)
def test_a_tensor_that_was_read_can_still_be_freed(name, backend, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NARROWFLOAT_BACKEND", backend)
    tensors = torch.randn(8, 32).bfloat16(), torch.randn(8), torch.tensor(0.5), torch.tensor([0, 8])
    result = CALLS[name](*tensors)
    for tensor in tensors:
        assert tensor.untyped_storage().resize_(0).nbytes() == 0, result


def test_a_gemm_follows_memory_that_is_freed_and_restored_elsewhere():
    x, elements, scales = torch.randn(2, 32), torch.randn(8, 32).to(torch.float8_e4m3fn), torch.rand(8, 1)
    q = nf.Quantized(elements, scales, "fp8_row")
    nf.linear(x, q)
    storage = elements.untyped_storage()
    storage.resize_(0)
    with pytest.raises(nf.InvalidValueError, match="has been freed"):
        nf.linear(x, q)
    storage.resize_(8 * 32)
    elements.copy_(torch.randn(8, 32))
    for _ in range(2):
        torch.testing.assert_close(nf.linear(x, q), x @ (elements.float() * scales).T)
        scales.share_memory_().mul_(2)
    alive = weakref.ref(q.elements.data)
    del q
    gc.collect()
    assert alive() is None


def test_an_array_that_the_caller_keeps_cannot_lose_its_memory():
    tensor = torch.ones(4).to(torch.float8_e4m3fn)
    shared = nf.asarray(tensor).to_numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert shared.tolist() == [1] * 4


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_row"])
@pytest.mark.parametrize("is_torch_s_memory", [False, True])
def test_loading_a_state_changes_only_that_module(scheme, is_torch_s_memory):
    q, bias, x = weight(scheme).to_torch(copy=is_torch_s_memory or None), torch.ones(8), torch.randn(2, 32)
    a, b, values = nft.Linear(q, bias), nft.Linear(q, bias), nf.dequantize(q)
    tied = nft.Embedding(a.weight)
    assert a.weight.elements.data_ptr() == q.elements.data.data_ptr()
    for _ in range(2):
        held, before, new = a.weight.value.T, a.weight.dequantize(), weight(scheme)
        a(x)
        a.load_state_dict(nft.Linear(new, torch.zeros(8)).state_dict())
        torch.testing.assert_close(a(x), x @ nf.dequantize(new).T)
        torch.testing.assert_close(b(x), x @ values.T + 1)
        assert torch.equal(tied(torch.arange(8)), nf.dequantize(new)) and torch.equal(nf.dequantize(held), before.T)
        assert torch.equal(nf.dequantize(q), values) and bias.tolist() == [1] * 8


def test_a_state_that_was_assigned_is_not_overwritten_later():
    layer, state = (
        nft.Linear(weight()),
        {name: each.clone() for name, each in nft.Linear(weight()).state_dict().items()},
    )
    before = {name: each.tolist() for name, each in state.items()}
    layer.load_state_dict(state, assign=True)
    layer.load_state_dict(nft.Linear(weight()).state_dict())
    assert {name: each.tolist() for name, each in state.items()} == before


def test_memory_of_its_own_is_loaded_in_place_where_a_cuda_graph_would_read_it():
    layer = nft.Linear(weight().to_torch(copy=True))
    with torch.no_grad():
        layer(torch.randn(2, 32))
    addresses = [each.data_ptr() for each in layer.buffers()]
    layer.load_state_dict(nft.Linear(weight()).state_dict())
    assert [each.data_ptr() for each in layer.buffers()] == addresses


def test_loading_a_state_leaves_the_mapped_file_alone(tmp_path):
    folder = quantized(tmp_path)
    first, second = nft.from_pretrained(folder), nft.from_pretrained(folder)
    before = {name: each.clone() for name, each in second.state_dict().items()}
    first.load_state_dict({name: each if "format" in name else each * 0 for name, each in before.items()})
    for model in (second, nft.from_pretrained(folder)):
        torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
