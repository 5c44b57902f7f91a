"""From a recipe to a plan: which layers, and which of them share a tensor scale."""

import pytest

import narrowfloat as nf
from narrowfloat import architectures
from narrowfloat.architectures import Architecture, Role
from narrowfloat.recipes import Candidate, Recipe, make_plan

MODULES = ["layers.1.mlp.up_proj", "layers.10.mlp.up_proj", "layers.10.attn.q_proj", "embed_tokens", "lm_head"]
NO_CONFIG = architectures.find(None)


def plan(modules=MODULES, architecture=NO_CONFIG, scheme="nvfp4", **options):
    candidates = [Candidate(f"{name}.weight", architecture.role(name), architecture, 64) for name in modules]
    candidates.append(Candidate("norm.weight", Role.OTHER, architecture, obstacle="not a weight matrix"))
    return make_plan(Recipe.parse("test", scheme, **options), candidates)


def groups(*arguments, **options):
    return [
        " ".join(each.module.rpartition(".")[2] for each in group) for group in plan(*arguments, **options).groups()
    ]


@pytest.mark.parametrize(
    ("include", "exclude", "chosen"),
    [
        ([], [], [0, 1, 2]),
        ([], ["layers.1"], [1, 2]),
        ([], ["*.mlp.*"], [2]),
        ([], ["q_*", "layers.1.mlp.up_proj.weight"], [1]),
        ([], ["norm"], [0, 1, 2]),
        (["lm_head"], [], [0, 1, 2, 4]),
        (["*"], ["up_proj", "lm_head"], [2, 3]),
    ],
)
def test_patterns(include, exclude, chosen):
    found = plan(include=include, exclude=exclude)
    assert [layer.module for layer in found.layers.values()] == [MODULES[i] for i in chosen]
    assert len(found.kept) == len(MODULES) + 1 - len(chosen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["proj"]}, r"exclude=\['proj'\] matches no tensor"),
        ({"include": ["lm_head", "norm"]}, r"include=\['norm'\] matches no weight matrix"),
    ],
)
def test_patterns_that_match_nothing_are_refused(options, message):
    with pytest.raises(nf.CheckpointError, match=message):
        plan(**options)


def test_only_a_scheme_with_a_tensor_scale_has_groups():
    modules = [f"layers.0.self_attn.{name}_proj" for name in "qkvo"]
    assert groups(modules) == ["q_proj k_proj v_proj", "o_proj"]
    assert groups(modules, scheme="mxfp4") == ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.mark.parametrize(
    ("model_type", "parent", "names"),
    [
        ("whisper", "encoder_attn", "q_proj k_proj v_proj"),
        ("t5", "layer.1.EncDecAttention", "q k v"),
        ("bert", "crossattention.self", "query key value"),
        (None, "attn2", "to_q to_k to_v"),
        ("new", "cross_attn", "q_proj k_proj v_proj"),
    ],
)
def test_cross_attention_s_query_reads_another_input_and_has_its_own_tensor_scale(model_type, parent, names):
    modules = [f"layers.0.{parent}.{name}" for name in names.split()]
    assert groups(modules, architectures.find({"model_type": model_type})) == names.split(" ", 1)


def test_one_record_describes_a_new_family():
    acme = Architecture("acme", roles={"dispatch": Role.ROUTER}, kept=("decay",), fused=(("left", "right"),))
    modules = [f"layers.0.mixer.{name}" for name in ("left", "right", "out", "dispatch", "decay")]
    assert groups(modules, acme) == ["left right", "out"]
    assert groups(modules, acme, include=["decay"]) == ["left right", "out", "decay"]
