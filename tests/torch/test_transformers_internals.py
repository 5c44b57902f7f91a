"""Each private name of transformers that we use still means what we take it to mean."""

import math

import pytest
import tiny_models
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn

from narrowfloat.torch import transformers_internals as internals

GATE = "model.layers.0.block_sparse_moe.experts.1.w1.weight"
STACK = "model.layers.0.mlp.experts.gate_up_proj"


def test_models_and_hooks_are_recognized():
    model = tiny_models.build("llama")
    assert internals.is_model(model) and not internals.is_model(model.lm_head)
    assert not internals.has_accelerate_hook(model.lm_head)
    assert internals.has_accelerate_hook(add_hook_to_module(model.lm_head, ModelHook()))


def test_experts():
    block = tiny_models.build("mixtral").model.layers[0].mlp
    assert internals.expert_weight_names(block.experts) == ("gate_up_proj", "down_proj")
    assert not internals.expert_weight_names(block)
    gate, up = torch.randn(2, 3, 8)
    found = internals.apply_expert_activation(block.experts, torch.cat([gate, up], -1))
    torch.testing.assert_close(found, nn.functional.silu(gate) * up)


@pytest.mark.parametrize(("dtype", "patterns"), [(torch.float16, ["wo"]), (torch.float32, [])])
def test_float32_patterns(dtype, patterns):
    assert internals.float32_patterns(tiny_models.build("t5"), dtype) == patterns


def test_special_floats():
    assert internals.decode_special_floats({"limit": {"__float__": "Infinity"}}) == {"limit": math.inf}


def test_auto_classes():
    config, llama = transformers.LlamaConfig(), transformers.LlamaForCausalLM
    assert internals.resolve_auto_class(transformers.AutoModelForCausalLM, config) is llama
    assert internals.resolve_auto_class(llama, config) is llama
    assert internals.resolve_auto_class(transformers.AutoModelForMaskedLM, config) is None


def test_conversions_are_applied_recorded_and_reversed():
    model = tiny_models.build("mixtral")
    loading = internals.WeightConversions.for_loading(model)
    name, pattern = loading.rename(GATE, model.base_model_prefix, model.state_dict())
    assert name == STACK and loading.expert_patterns(pattern).index(pattern) == 0
    loading.record_in(model)
    saving = internals.WeightConversions.for_saving(model)
    assert len(saving.expert_patterns(saving.rename(STACK)[1])) == 2
    assert GATE in internals.revert_conversions(model, {STACK: model.get_parameter(STACK)})


def test_tied_weights_can_be_read_and_replaced():
    model = tiny_models.build("t5")
    assert internals.tied_weights(model)["encoder.embed_tokens.weight"] == "shared.weight"
    assert not internals.tied_weights(model.lm_head)
    internals.set_tied_weights(model, {})
    model.encoder.embed_tokens.weight = untied = nn.Parameter(model.shared.weight.detach().clone())
    model.tie_weights()
    assert model.encoder.embed_tokens.weight is untied


def test_ignored_weights_are_those_that_transformers_does_not_save(tmp_path):
    model = tiny_models.build("llama")
    assert not internals.is_ignored_on_save(model, "model.norm.weight")
    model._keys_to_ignore_on_save = {"model.norm.weight"}
    model.save_pretrained(tmp_path)
    assert internals.is_ignored_on_save(model, "model.norm.weight")
    assert b"model.norm.weight" not in (tmp_path / "model.safetensors").read_bytes()


def test_an_adapter_that_transformers_added_is_recognized():
    peft = pytest.importorskip("peft")
    model = tiny_models.build("llama")
    assert not internals.has_peft_adapter(model) and internals.commit_hash(model.config) is None
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert internals.has_peft_adapter(model)
