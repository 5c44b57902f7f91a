"""Each output loads in stock vLLM with the right weights and scales, or is refused and would indeed go wrong."""

from functools import cache
from unittest import mock

import gpu_stand_ins
import pytest
import read_back
import tiny_models
import torch
import transformers
from tokenizers import Tokenizer, models

import narrowfloat as nf
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint
from narrowfloat.checkpoints.loaders.vllm import Vllm

CT = "compressed-tensors"
DENSE = {**tiny_models.MOE, "num_hidden_layers": 1, "head_dim": 64, "moe_intermediate_size": 256}
SPARSE = {**DENSE, "num_local_experts": 4, "num_experts": 4}
ATTENTION = {"layer_types": ["full_attention"]}
MODELS = {
    "llama": DENSE,
    "qwen3": DENSE,
    "qwen3:narrow": {**DENSE, "head_dim": 32},
    "qwen3:tied": {**DENSE, "tie_word_embeddings": True},
    "qwen3_moe": SPARSE,
    "mixtral": SPARSE,
    "gpt_oss": SPARSE,
    "granitemoe": {**SPARSE, "num_attention_heads": 2},
    "llama4_text": {**SPARSE, "intermediate_size_mlp": 128, "num_experts_per_tok": 1},
    "qwen3_5_moe_text": {**SPARSE, **ATTENTION},
    "gemma4_text": {**SPARSE, **ATTENTION, "enable_moe_block": True, "top_k_experts": 2, "global_head_dim": 64}
    | {"hidden_size_per_layer_input": 0},
}
STACKED = ("gemma4_text", "granitemoe", "llama4_text", "qwen3_5_moe_text")
SCHEMES = {
    CT: ("fp8_tensor", "fp8_row", "fp8_block", "mxfp8", "mxfp6", "mxfp4", "nvfp4"),
    "fp8": ("fp8_tensor", "fp8_block"),
    "modelopt": ("fp8_tensor", "fp8_row", "fp8_block", "mxfp8", "nvfp4"),
    "quark": ("fp8_tensor", "fp8_row", "mxfp6", "mxfp6_e3m2", "mxfp4"),
}
EVERY = [(dialect, scheme) for dialect, names in SCHEMES.items() for scheme in names]
NOT_FOR_EXPERTS = [("modelopt", scheme) for scheme in ("fp8_tensor", "fp8_row", "fp8_block")]
FOR_EXPERTS = [each for each in EVERY if each not in NOT_FOR_EXPERTS]
ONE_EACH = [(dialect, names[-1]) for dialect, names in SCHEMES.items()]
MIXING = [each for each in ONE_EACH if each[0] != "fp8"]
PAIRS = [
    *((dialect, name, name) for dialect in (CT, "modelopt", "quark") for name in ("nvfp4", "fp8_tensor")),
    *((CT, "mxfp4", inputs) for inputs in ("mxfp4", "mxfp8", "fp8_row", "fp8_group")),
    *((CT, weights, "mxfp8") for weights in ("mxfp6", "mxfp8")),
    *((dialect, "fp8_row", "fp8_row") for dialect in (CT, "quark")),
    *((dialect, "fp8_block", "fp8_group") for dialect in (CT, "fp8")),
    *(("quark", "mxfp4", inputs) for inputs in ("mxfp4", "mxfp6")),
    ("fp8", "fp8_tensor", "fp8_tensor"),
]
DENSE_PAIRS = [
    *((dialect, *pair) for dialect in (CT, "quark") for pair in [("fp8_row", "fp8_tensor"), ("fp8_tensor", "fp8_row")]),
    ("quark", "mxfp6", "mxfp4"),
]


def case(model, dialect, scheme, **options):
    name = "-".join([model, dialect, scheme, *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(model, scheme, {"dialect": dialect, **options}, id=name)


ACCEPTED = [
    *(case("llama", *each) for each in EVERY),
    *(case(model, *each) for model in ("qwen3_moe", "mixtral", "gemma4_text") for each in FOR_EXPERTS),
    *(case(model, *each) for model in STACKED[1:] for each in ONE_EACH),
    case("gpt_oss", "gpt-oss", "mxfp4"),
    *(case("gpt_oss", "quark", scheme) for scheme in ("mxfp4", "fp8_tensor", "fp8_row")),
    *(case("qwen3_moe", dialect, scheme, activations=inputs) for dialect, scheme, inputs in PAIRS),
    *(case("qwen3", dialect, scheme, activations=inputs) for dialect, scheme, inputs in DENSE_PAIRS),
    *(case("gemma4_text", CT, scheme, activations=scheme) for scheme in ("nvfp4", "fp8_tensor")),
    *(case("qwen3", *each, kv_cache="fp8") for each in ONE_EACH),
    *(case("llama", *each, layers={"[qkv]_proj": "fp8_row"}) for each in MIXING),
    *(case(model, *each, layers={"self_attn": "fp8_row"}) for model in ("mixtral", "gemma4_text") for each in MIXING),
    *(case(model, *each, exclude="experts") for model in ("mixtral", "gemma4_text") for each in ONE_EACH),
    *(case("gpt_oss", *each, exclude="experts") for each in ONE_EACH if each[0] != "quark"),
    *(case("llama", dialect, "nvfp4", include="lm_head") for dialect in (CT, "modelopt")),
    case("llama", CT, "nvfp4", layers={"lm_head": "fp8_row"}),
]
REFUSED = [
    case("llama", CT, "fp8_group"),
    case("llama", "quark", "nvfp4"),
    *(case("llama", "fp8", scheme) for scheme in ("fp8_group", "mxfp8")),
    *(case("llama", *each, include="lm_head") for each in [("fp8", "fp8_block"), ("quark", "mxfp4")]),
    *(case(model, CT, "nvfp4", include="embed_tokens") for model in ("qwen3", "qwen3:tied")),
    *(case("qwen3:narrow", dialect, "fp8_block") for dialect in (CT, "fp8", "modelopt")),
    case("llama", CT, "nvfp4", exclude="q_proj"),
    case("llama", CT, "nvfp4", layers={"q_proj": "fp8_row"}),
    *(case("qwen3_moe", *each) for each in NOT_FOR_EXPERTS),
    case("qwen3_moe", "modelopt", "fp8_block", layers={"self_attn": "nvfp4"}),
    case("qwen3_moe", "fp8", "fp8_block", layers={"experts": "mxfp4"}),
    *(case("qwen3_moe", dialect, scheme, activations=inputs) for dialect, scheme, inputs in DENSE_PAIRS),
    *(case("qwen3", "quark", scheme, activations="fp8_row") for scheme in ("mxfp4", "mxfp6")),
    *(case("gpt_oss", *each) for each in ONE_EACH if each[0] != "quark"),
    case("gpt_oss", "quark", "mxfp6"),
    case("llama4_text", CT, "fp8_block"),
    case("gpt_oss", "quark", "mxfp4", exclude="experts"),
]


@pytest.fixture(scope="module", autouse=True)
def _vllm():
    with read_back.one_rank(), gpu_stand_ins.installed():
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Returns the folder of a tiny model, which has a tokenizer of ASCII characters."""

    @cache
    def save(name):
        folder, model = tmp_path_factory.mktemp("source"), tiny_models.build(name.partition(":")[0], **MODELS[name])
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.data.normal_()
        model.save_pretrained(folder, save_original_format=name != "qwen3_5_moe_text")
        characters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
        transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="\2").save_pretrained(folder)
        return folder

    return save


def write(source, scheme, output, options):
    if options.get("activations") in ("nvfp4", "fp8_tensor") or "kv_cache" in options:
        options = {**options, "calibration_text": __file__, "calibration_tokens": 64}
    return quantize_checkpoint(source, scheme, output, loaders="vllm", **options)


def errors(found, expected):
    pairs = ((name, found.weights[name], each) for name, each in expected.weights.items())
    return {name: float((ours - each).norm() / each.norm().clamp(min=1e-9)) for name, ours, each in pairs}


def load_expanded(folder):
    """Returns what vLLM makes of the same values in bfloat16, which names and fuses them as in the quantized model."""
    convert_checkpoint(folder, "bfloat16", folder.with_name("expanded"))
    return read_back.load(folder.with_name("expanded"))


def stored_scales(folder, *endings):
    return [float(each.item()) for name, each in nf.load(folder).items() if name.endswith(endings)]


load_original = cache(read_back.load)


@pytest.mark.parametrize(("model", "scheme", "options"), ACCEPTED)
def test_it_loads_the_right_weights_and_scales(source, tmp_path, model, scheme, options):
    report = write(source(model), scheme, output := tmp_path / "output", options)
    needs_flag = any("--kv-cache-dtype fp8" in note for note in report.notes)
    found = read_back.load(output, **({"kv_cache_dtype": "fp8"} if needs_flag else {}))

    assert found.quantized
    assert not {name: each for name, each in errors(found, load_expanded(output)).items() if not each <= 2**-8}
    for name, each in errors(found, load_original(source(model))).items():
        assert 0.01 < each < 0.3 if name in found.quantized else each == 0, name

    assert found.cache_scales == pytest.approx(stored_scales(output, ".k_scale", ".v_scale"), rel=2**-8)
    assert bool(found.cache_scales) == ("kv_cache" in options)
    if options.get("activations") in ("nvfp4", "fp8_tensor"):
        stored = torch.tensor(stored_scales(output, ".input_scale"))
        assert found.input_scales
        for name, scales in found.input_scales.items():
            assert torch.isclose(scales.float().reshape(-1, 1), stored, rtol=2**-8).any(1).all(), name


@pytest.mark.parametrize(("model", "scheme", "options"), REFUSED)
def test_what_is_refused_would_go_wrong(source, tmp_path, model, scheme, options):
    with pytest.raises(nf.CheckpointError, match="vLLM"):
        write(source(model), scheme, output := tmp_path / "output", options)
    with mock.patch.object(Vllm, "faults", lambda *_: ()):
        write(source(model), scheme, output, options)
    expected = load_expanded(output)
    try:
        found = read_back.load(output)
    except (AssertionError, AttributeError, KeyError, RuntimeError, ValueError):
        return
    assert not all(each < 0.02 for each in errors(found, expected).values())


@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_row", "fp8_block"])
def test_only_the_experts_get_the_activations_that_it_needs_and_the_report_says_so(source, tmp_path, scheme):
    report = write(source("qwen3_moe"), scheme, tmp_path / "output", {})
    assert any("will quantize the experts' activations" in note for note in report.notes)
    groups = nf.load(tmp_path / "output").config["quantization_config"]["config_groups"].values()
    assert [(each["targets"] == ["Linear"], bool(each["input_activations"])) for each in groups] == [
        (False, True),
        (True, False),
    ]


@pytest.mark.parametrize("target", [CT, "modelopt"])
def test_a_converted_checkpoint_loads_with_the_same_weights(source, tmp_path, target):
    quantize_checkpoint(source("gemma4_text"), "nvfp4", tmp_path / "stacked", dialect="narrowfloat")
    convert_checkpoint(tmp_path / "stacked", target, tmp_path / "output", loaders="vllm")
    assert all(
        each <= 2**-8
        for each in errors(read_back.load(tmp_path / "output"), load_expanded(tmp_path / "stacked")).values()
    )
