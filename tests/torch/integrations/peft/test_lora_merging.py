"""`merge_lora`, against sums made here and against stock PEFT's merge."""

import copy

import peft
import pytest
import tiny_models
import torch
import transformers
from torch import nn

import narrowfloat as nf
import narrowfloat.torch as nft

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
QKV = ("q_proj", "k_proj", "v_proj")


def adapted(scheme, size, names=("proj",), targets=None, axis=-1):
    """Equal layers with equal adapters; their weight; and the update, which is `size` times as large."""
    torch.manual_seed(0)
    q = nf.quantize(torch.randn(130, 200), scheme, axis=axis)
    model = nft.add_lora(nn.ModuleDict({name: nft.Linear(q) for name in names}), r=4, target_modules=targets)
    a, b = torch.randn(4, 200), torch.randn(130, 4) * size / 4
    for name in model.targeted_module_names:
        layer = model.get_base_model()[name]
        layer.lora_A.default.weight.data, layer.lora_B.default.weight.data = a, b
    return model, q, b @ a * 2  # lora_alpha is 8


def values(layer):
    return layer.weight.dequantize()


def survival(layer, q, update):
    return float(((values(layer) - nf.dequantize(q)) * update).sum() / update.square().sum())


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("scheme", nf.SCHEMES)
def test_nearest_rounding_is_as_close_as_quantizing_the_sum_and_no_update_changes_nothing(scheme, axis):
    model, q, update = adapted(scheme, 0.5, axis=axis)
    layer, exact = nft.merge_lora(model, rounding="nearest_even").proj, nf.dequantize(q) + update
    assert (type(layer), layer.weight.scheme, layer.weight.axis) == (nft.Linear, nf.scheme(scheme), axis)
    assert (values(layer) - exact).norm() <= 1.0001 * (
        nf.dequantize(nf.quantize(exact, scheme, axis=axis)) - exact
    ).norm()
    unchanged = nft.merge_lora(adapted(scheme, 0, axis=axis)[0])
    assert torch.equal(values(unchanged.proj), nf.dequantize(q))


@pytest.mark.parametrize(("scheme", "size"), [("nvfp4", 0.01), ("mxfp4", 0.01), ("fp8_row", 0.0005)])
def test_small_updates_survive_by_default_but_not_rounding_to_nearest(scheme, size):
    model, q, update = adapted(scheme, size)
    with pytest.warns(UserWarning, match=r"only \d+% of the update survived.*stochastic"):
        assert survival(nft.merge_lora(model, rounding="nearest_even").proj, q, update) < 0.1
    merged = nft.merge_lora(adapted(scheme, size)[0])
    assert 0.8 < survival(merged.proj, q, update) < 1.2
    again = nft.merge_lora(adapted(scheme, size)[0], rounding="stochastic", seed=0)
    torch.testing.assert_close(again.state_dict(), merged.state_dict(), atol=0, rtol=0)


def with_update(layer, b, a):
    """A model of one layer, whose adapter adds `b @ a`."""
    model = nft.add_lora(nn.ModuleDict({"proj": layer}), r=len(a), lora_alpha=len(a))
    model.proj.lora_A.default.weight.data, model.proj.lora_B.default.weight.data = a, b
    return model


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("scheme", [*nf.SCHEMES, "float4_e2m1fn/1x32/bfloat16"])
def test_an_update_that_pushes_past_the_largest_code_is_not_clipped_away(scheme, axis):
    torch.manual_seed(0)
    b, a = torch.randn(512, 1).sign(), torch.randn(1, 500).sign()
    # Every sixteenth weight is on the largest code, and the update pushes it a little further.
    (b if axis == -2 else a.T)[torch.arange(512 if axis == -2 else 500) % 16 != 0] = 0
    largest = nf.scheme(scheme).element.max
    q = nf.quantize(torch.where(b @ a != 0, b @ a, torch.rand(512, 500) - 0.5) * largest, scheme, axis=axis)
    b *= largest * nf.scheme(scheme).element.eps / 25
    layer = nft.merge_lora(with_update(nft.Linear(q), b, a)).proj
    assert layer.weight.scheme == nf.scheme(scheme)
    assert survival(layer, q, b @ a) == pytest.approx(1, abs=0.3)


def test_rows_without_an_update_keep_their_values():
    torch.manual_seed(0)
    q, b = nf.quantize(torch.randn(2048, 2048), "fp8_row"), torch.zeros(2048, 1)
    b[0] = 0.1
    merged = nft.merge_lora(with_update(nft.Linear(q), b, torch.randn(1, 2048)))
    assert torch.equal(values(merged.proj)[1:], nf.dequantize(q)[1:])


def test_an_update_too_small_to_move_any_weight_is_refused_unless_a_rounding_is_named():
    model, _, _ = adapted("mxfp4", 1e-9, QKV)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(nf.Error, match=r"only 0% of the update would survive.*rounding='stochastic'"):
        nft.merge_lora(model)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    with pytest.warns(UserWarning, match="only 0% of the update survived") as caught:
        nft.merge_lora(model, rounding="stochastic")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(200, 130),
        lambda: transformers.Conv1D(130, 200),
        lambda: nn.Embedding(200, 130),
        lambda: nn.Conv2d(64, 64, 3),
        lambda: nn.MultiheadAttention(128, 2),
    ],
    ids=["Linear", "Conv1D", "Embedding", "Conv2d", "MultiheadAttention"],
)
def test_small_updates_survive_in_ordinary_16_bit_layers(build, dtype):
    def model(layer_dtype):
        torch.manual_seed(0)
        layer = build()
        for each in layer.parameters():
            each.data = (1.25 + torch.rand_like(each) / 2).to(dtype).to(layer_dtype)
        options = {"r": 1, "lora_alpha": 1, "fan_in_fan_out": isinstance(layer, transformers.Conv1D)}
        tuned = nft.add_lora(nn.ModuleDict({"proj": layer}), target_modules=["proj"], **options)
        for name, each in tuned.named_parameters():
            if "lora_" in name:
                each.data = torch.randn(each.shape).sign() * (torch.finfo(dtype).eps / 8) ** 0.5
        return tuned

    def flat(model):
        return torch.cat([each.detach().float().flatten() for _, each in sorted(model.state_dict().items())])

    before, merged = flat(model(dtype).unload()), nft.merge_lora(model(dtype))
    update, change = flat(model(torch.float32).merge_and_unload()) - before, flat(merged) - before
    assert float(change @ update / (update @ update)) == pytest.approx(1, abs=0.06)
    assert change.abs().max() == torch.finfo(dtype).eps and not change[update == 0].any()
    assert {each.dtype for each in merged.parameters()} == {dtype}
    assert torch.equal(flat(nft.merge_lora(model(dtype))), flat(merged))
    with pytest.warns(UserWarning, match="only 0% of the update survived"):
        assert torch.equal(flat(nft.merge_lora(model(dtype), rounding="nearest_even")), before)


def test_a_sum_that_overflows_is_refused():
    model = with_update(nn.Linear(4, 4).half(), torch.full((4, 1), 300.0), torch.full((1, 4), 300.0))
    with pytest.raises(nf.Error, match=r"proj overflows torch\.float16"):
        nft.merge_lora(model)
    assert model.proj.weight.isfinite().all()


def test_noise_repeats_for_a_seed_and_differs_between_seeds_and_layers():
    a, b, c = (nft.merge_lora(adapted("mxfp4", 0.1, QKV)[0], rounding="stochastic", seed=seed) for seed in (1, 1, 2))
    assert torch.equal(values(a.q_proj), values(b.q_proj))
    assert not torch.equal(values(a.q_proj), values(c.q_proj))
    assert not torch.equal(values(a.q_proj), values(a.k_proj))


@pytest.mark.parametrize(("size", "grows"), [(0.15, False), (4, True)])
def test_siblings_go_on_sharing_a_tensor_scale(size, grows):
    model, q, update = adapted("nvfp4", size, (*QKV, "wkv"), ["q_proj"])
    model.get_base_model()["own_scale"] = nft.Linear(nf.quantize(torch.ones(4, 16), "nvfp4"))
    model.get_base_model()["nephews"] = nn.Sequential(nft.Linear(q))
    others = [model.own_scale.weight, model.nephews[0].weight]
    merged, exact = nft.merge_lora(model), nf.dequantize(q) + update
    (t,) = {float(merged[name].weight.value.tensor_scale) for name in (*QKV, "wkv")}
    assert (t > q.tensor_scale) == grows
    assert [merged.own_scale.weight, merged.nephews[0].weight] == others
    assert torch.equal(values(merged.k_proj), nf.dequantize(q))
    assert (values(merged.q_proj) - exact).norm() < 0.15 * exact.norm()
    assert values(merged.q_proj).abs().max() > 0.88 * exact.abs().max()


def test_autocast_does_not_change_the_merge():
    with torch.autocast("cpu"):
        found = nft.merge_lora(adapted("fp8_row", 0.5)[0])
    assert torch.equal(values(found.proj), values(nft.merge_lora(adapted("fp8_row", 0.5)[0]).proj))


@pytest.mark.parametrize(("model_type", "kept"), [("llama", "*o_proj"), ("gpt2", "*c_fc")])
def test_a_partly_packed_model_merges_as_stock_peft_does(model_type, kept, tmp_path):
    stock = tiny_models.build(model_type, torch.float32)
    packed = copy.deepcopy(stock)
    nft.quantize_model(packed, "fp8_row", exclude=[kept])
    kinds = [(name, type(module)) for name, module in packed.named_modules()]
    model = nft.add_lora(packed, init_lora_weights=False, modules_to_save=["norm", "ln_f"])
    for each in model.parameters():
        each.data *= 1 + each.requires_grad
    model.save_pretrained(tmp_path)
    expected = peft.PeftModel.from_pretrained(stock, tmp_path).merge_and_unload()
    merged = nft.merge_lora(model)
    assert merged is packed and [(name, type(module)) for name, module in merged.named_modules()] == kinds
    for name, module in merged.named_modules():
        if isinstance(module, nft.Linear):
            weight = expected.get_submodule(name).weight
            assert (values(module) - (weight.T if module.is_conv1d else weight)).norm() < 0.06 * weight.norm()
    for name, parameter in merged.named_parameters():
        torch.testing.assert_close(parameter, expected.get_parameter(name))
    with pytest.raises(nf.Error, match="already merged"):
        nft.merge_lora(model)


def test_refusals_come_before_any_change():
    model, q, _ = adapted("nvfp4", 1, QKV)
    for options in ({"rounding": "nearest_even", "seed": 1}, {"seed": 1.0}, {"rounding": "up"}):
        with pytest.raises(nf.Error, match="'stochastic' with an int"):
            nft.merge_lora(model, **options)
    with pytest.raises(nf.Error, match="what add_lora returned"):
        nft.merge_lora(model.get_base_model())
    with model.disable_adapter(), pytest.raises(nf.Error, match="disabled"):
        nft.merge_lora(model)
    model.v_proj.lora_B.default.weight.data = torch.full((130, 4), torch.nan)
    with pytest.raises(nf.Error, match="v_proj has NaN"):
        nft.merge_lora(model)
    assert torch.equal(values(model.q_proj), nf.dequantize(q))


def test_a_tied_weight_is_refused():
    weight = nft.PackedWeight(nf.quantize(torch.randn(32, 32), "mxfp4"))
    model = nft.add_lora(nn.Sequential(nft.Embedding(weight), nft.Linear(weight)))
    with pytest.raises(nf.Error, match="0 and 1 share a weight"):
        nft.merge_lora(model)


def test_a_layer_that_is_also_used_without_its_adapter_is_refused():
    layer = nft.Linear(nf.quantize(torch.randn(32, 32), "mxfp4"))
    model = nft.add_lora(nn.ModuleDict({"a": layer, "b": layer}), target_modules=["a"])
    with pytest.raises(nf.Error, match="a and b share a weight"):
        nft.merge_lora(model)


def test_from_a_checkpoint_through_trainer_to_a_checkpoint(tmp_path):
    tiny_models.save(tmp_path / "plain", "llama", torch.float32)
    model = nft.add_lora(nft.from_pretrained(tmp_path / "plain", scheme="nvfp4"), task_type="CAUSAL_LM")
    tokens = torch.arange(3, 19)[None]
    before = model(tokens, labels=tokens).loss
    settings = transformers.TrainingArguments(tmp_path, max_steps=4, learning_rate=2e-2, use_cpu=True, report_to=[])
    transformers.Trainer(model, settings, train_dataset=[{"input_ids": tokens[0], "labels": tokens[0]}]).train()
    reloaded = nft.add_lora(nft.from_pretrained(tmp_path / "plain", scheme="nvfp4"), tmp_path / "checkpoint-4")
    merged = nft.merge_lora(reloaded)
    merged.save_pretrained(tmp_path / "merged")
    output = nft.from_pretrained(tmp_path / "merged")(tokens, labels=tokens)
    assert torch.equal(output.logits, merged(tokens).logits)
    assert output.loss < 0.9 * before
