"""`quantize_model` refuses a model that already has an adapter, and both remedies that it names work."""

import peft
import pytest
import tiny_models
import torch
import transformers

import narrowfloat as nf
import narrowfloat.torch as nft


@pytest.fixture
def tuned(tmp_path):
    tiny_models.save(tmp_path / "base", "llama", torch.float32)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    return model


def test_a_model_with_an_adapter_is_refused_and_unchanged(tuned, tmp_path):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=32)
    for model in (tuned, loaded, loaded.model.layers[0], peft.get_peft_model(tiny_models.build("llama"), config)):
        with pytest.raises(nf.InvalidValueError, match=r"has a PEFT adapter; .*add_lora.*merge_and_unload"):
            nft.quantize_model(model, "mxfp8")
        assert not any(isinstance(module, nft.PackedWeight) for module in model.modules())


def test_the_adapter_can_be_added_afterwards_or_merged_first(tuned, tmp_path):
    expected = tiny_models.run(tuned)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    nft.quantize_model(base, "mxfp8")
    added, merged = nft.add_lora(base, tmp_path / "adapter"), tuned.merge_and_unload()
    nft.quantize_model(merged, "mxfp8")
    for model in (added, merged):
        assert (tiny_models.run(model) - expected).norm() < 0.1 * expected.norm()
