"""`from_pretrained(scheme=)` plans without side effects, and carries out the plan that `quantize_model` does."""

from dataclasses import replace

import pytest
import tiny_models
import torch
from pretrained_support import packed_names, plain

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.recipes import Plan, Recipe
from narrowfloat.torch import selection
from narrowfloat.torch.integrations.transformers.load_plan import make_load_plan


def assert_both_ways_agree(folder, kind, **options):
    loaded = nft.from_pretrained(plain(folder, kind), scheme="nvfp4", **options)
    in_memory = tiny_models.load(type(loaded), folder / "plain")
    nft.quantize_model(in_memory, "nvfp4", **options)
    assert packed_names(loaded) == packed_names(in_memory)
    torch.testing.assert_close(loaded.state_dict(), in_memory.state_dict(), rtol=0, atol=0)
    return loaded, in_memory


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss", "bart", "vit"])
def test_loading_gives_the_bytes_of_quantize_model(tmp_path, kind):
    assert_both_ways_agree(tmp_path, kind)


def test_each_layer_follows_its_own_plan(tmp_path, monkeypatch):
    def change(layer):
        if "down_proj" in layer.name:
            return replace(layer, scheme=nf.SCHEMES["mxfp8"], scale_rule="floor", activations="int8")
        return replace(layer, group=layer.name) if "q_proj" in layer.name else layer

    def make_mixed_plan(*arguments, make_plan=selection.make_plan):
        plan = make_plan(*arguments)
        return Plan({name: change(layer) for name, layer in plan.layers.items()}, plan.kept)

    monkeypatch.setattr(selection, "make_plan", make_mixed_plan)
    for model in assert_both_ways_agree(tmp_path, "llama"):
        mlp, attention = model.model.layers[0].mlp, model.model.layers[0].self_attn
        assert (mlp.down_proj.weight.scheme.name, mlp.down_proj.activations) == ("mxfp8", "int8")
        assert (mlp.up_proj.weight.scheme.name, mlp.up_proj.activations) == ("nvfp4", None)
        q, k, v = (float(getattr(attention, f"{name}_proj").weight.value.tensor_scale) for name in "qkv")
        assert q != k == v


def test_planning_leaves_the_model_alone(tmp_path):
    checkpoint = nf.load(plain(tmp_path, tie_word_embeddings=True))
    with torch.device("meta"):
        model = tiny_models.build("llama", tie_word_embeddings=True)
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # transformers ties only after loading

    def snapshot():
        return [(name, id(each)) for name, each in model.named_parameters()], dict(model.all_tied_weights_keys)

    before = snapshot()
    plan = make_load_plan(model, checkpoint, Recipe.parse("test", "nvfp4", include="lm_head"), torch.float32)
    assert snapshot() == before
    assert plan.packed[0].names == ("model.embed_tokens", "lm_head")
    assert all("norm" in name for name in plan.unpacked)
