"""Adapters on packed weights, against stock PEFT on the same weights dequantized."""

import copy
import sys

import huggingface_hub
import peft
import pytest
import tiny_models
import torch
from torch import nn

import narrowfloat as nf
import narrowfloat.torch as nft

TOKENS = torch.arange(3, 19).reshape(2, 8)


def twins(model_type="llama", scheme="nvfp4", dtype=torch.float32, **options):
    """A packed model, and a stock one with the same values."""
    stock = tiny_models.build(model_type, dtype)
    packed = copy.deepcopy(stock)
    nft.quantize_model(packed, scheme, **options)
    for name, module in packed.named_modules():
        if isinstance(module, nft.Linear):
            values = module.weight.dequantize()
            stock.get_submodule(name).weight.data = values.T.contiguous() if module.is_conv1d else values
        elif isinstance(module, nft.GroupedLinear):
            stock.get_parameter(name).data = module.weight.dequantize()
    return packed, stock


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


def gradients(model):
    model.zero_grad()
    model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad}


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "qwen2_moe", "deepseek_v3"])
def test_stock_peft_loads_our_adapter_with_the_same_logits_and_gradients(model_type, tmp_path):
    packed, stock = twins(model_type)
    before = logits(stock)
    linear = {name for name, module in packed.named_modules() if isinstance(module, nft.Linear)}
    ours = nft.add_lora(packed, r=4, init_lora_weights=False)
    assert set(ours.targeted_module_names) == linear
    assert {type(packed.get_submodule(name).base_layer) for name in linear} == {nft.Linear}
    ours.save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(stock, tmp_path, is_trainable=True, strict_adapter_check="error")
    close(logits(ours), logits(theirs))
    assert (logits(ours) - before).abs().max() > 0.1
    close(gradients(ours), gradients(theirs))
    close(logits(nft.add_lora(twins(model_type)[0], tmp_path)), logits(theirs))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj"], "use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("llama", {"target_modules": "all-linear", "modules_to_save": ["norm"], "task_type": "CAUSAL_LM"}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "bias": "lora_only"}),
    ],
)
def test_we_load_stock_pefts_adapter(model_type, options, tmp_path):
    packed, stock = twins(model_type, "fp8_row")
    theirs = peft.get_peft_model(stock, peft.LoraConfig(**options))
    for each in theirs.parameters():
        each.data += 0.05 * each.requires_grad * torch.randn_like(each)
    theirs.save_pretrained(tmp_path)
    ours = nft.add_lora(packed, str(tmp_path))
    close(logits(ours), logits(theirs))
    close(gradients(ours), gradients(theirs))


def test_training_lowers_the_loss_and_changes_only_the_adapter():
    packed, _ = twins(dtype=torch.bfloat16)
    frozen = [(each, each.clone()) for each in packed.state_dict().values()]
    config = peft.LoraConfig(r=4)
    model = nft.add_lora(packed, config)
    assert config == peft.LoraConfig(r=4)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(model(input_ids=TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    assert all(torch.equal(*pair) for pair in frozen)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_and_gives_the_same_gradients(reentrant):
    model = nft.add_lora(twins()[0], init_lora_weights=False).train()
    expected, calls = gradients(model), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.get_base_model().model.layers[0].mlp.up_proj.base_layer.register_forward_hook(lambda *_: calls.append(1))
    close(gradients(model), expected, 1e-6)
    assert len(calls) == 2


def test_autocast():
    model = nft.add_lora(twins()[0], init_lora_weights=False)
    expected = gradients(model)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(input_ids=TOKENS, labels=TOKENS)
    model.zero_grad()
    output.loss.backward()
    assert output.logits.dtype == torch.bfloat16
    for name, gradient in expected.items():
        assert (model.get_parameter(name).grad - gradient).norm() < 0.1 * gradient.norm()


@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter"])
def test_pefts_own_merge_fails_before_changing_anything(method):
    model = nft.add_lora(twins(exclude=["*q_proj"])[0], init_lora_weights=False)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(nf.Error, match="merge_lora"):
        getattr(model, method)()
    close(model.state_dict(), before, 0)
    with pytest.raises(nf.Error, match="merge_lora"):
        model.get_base_model().model.layers[0].mlp.up_proj.merge()


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"init_lora_weights": "pissa"}, "pissa"),
        ("llama", {"init_lora_weights": "olora"}, "olora"),
        ("llama", {"lora_bias": True}, "lora_bias"),
        ("llama", {"trainable_token_indices": [1]}, "trainable_token_indices"),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}, "modules_to_save"),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, "output head"),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}, "packed Embedding"),
        ("llama", {"adapter": peft.IA3Config()}, "IA3Config"),
        ("llama", {"adapter": peft.LoraConfig(), "r": 2}, "leave out r"),
        ("llama", {"adapter": "no such folder"}, "adapter_config.json"),
        ("qwen3_moe", {"target_modules": ["q_proj", "experts"]}, "experts"),
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj"]}, "experts"),
        ("qwen3_moe", {"target_modules": ["q_proj", "down_proj"]}, "experts"),
        ("gpt_oss", {"target_modules": ["q_proj", "down_proj"]}, "experts"),
        ("gpt_oss", {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
    ],
)
def test_refusals_name_the_setting_and_leave_the_model_alone(model_type, options, message):
    model = tiny_models.build(model_type)
    nft.quantize_model(model, "fp8_row", include=["lm_head", "*embed_tokens"])
    before = [(name, type(module)) for name, module in model.named_modules()]
    with pytest.raises(nf.Error, match=message):
        nft.add_lora(model, **options)
    assert [(name, type(module)) for name, module in model.named_modules()] == before
    assert all(each.requires_grad for each in model.parameters())
    nft.add_lora(model)


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 128}])
def test_another_models_adapter_is_refused(changes, tmp_path):
    config = peft.LoraConfig(target_modules=["up_proj"])
    peft.get_peft_model(tiny_models.build("llama", **changes), config).save_pretrained(tmp_path)
    with pytest.raises(nf.Error, match="does not fit"):
        nft.add_lora(twins()[0], tmp_path)


def test_a_refused_adapter_leaves_the_models_biases_alone(tmp_path):
    config = peft.LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True, bias="all")
    other = peft.get_peft_model(tiny_models.build("gpt2", torch.float32, num_hidden_layers=3), config)
    for each in other.parameters():
        each.data += 1
    other.save_pretrained(tmp_path)
    model = twins("gpt2")[0]
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(nf.Error, match="does not fit"):
        nft.add_lora(model, tmp_path)
    close(model.state_dict(), before, 0)


@pytest.mark.parametrize("place", ["~/tuned", "owner/name@v1/tuned"])
def test_an_adapter_beside_a_whole_model_loads_from_the_home_folder_or_the_hub(place, tmp_path, monkeypatch):
    def snapshot_download(repo, *, revision, allow_patterns):
        assert (repo, revision) == ("owner/name", "v1")
        assert allow_patterns == ["tuned/adapter_config.json", "tuned/adapter_model.safetensors"]
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setenv("HOME", str(tmp_path))
    stock = tiny_models.build("llama", torch.float32)
    stock.save_pretrained(tmp_path / "tuned")
    theirs = peft.get_peft_model(stock, peft.LoraConfig(init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "tuned")
    base = nft.from_pretrained(tmp_path / "tuned" / "model.safetensors")
    close(logits(nft.add_lora(base, place)), logits(theirs))


def test_a_second_adapter_goes_through_peft_and_is_checked_too():
    model = nft.add_lora(twins()[0])
    with pytest.raises(nf.Error, match="already has an adapter"):
        nft.add_lora(model)
    with pytest.raises(nf.Error, match="use_dora"):
        model.add_adapter("dora", peft.LoraConfig(use_dora=True))


def test_without_peft_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(nf.Error, match=r"narrowfloat\[lora\]"):
        nft.add_lora(nn.Sequential(nn.Linear(4, 4)))
