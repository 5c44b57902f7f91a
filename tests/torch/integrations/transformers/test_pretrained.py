"""`from_pretrained`, against stock transformers on the same checkpoint dequantized."""

import copy
import pickle
import subprocess
import sys

import pytest
import tiny_models
import torch
import transformers
from pretrained_support import assert_matches_stock, edit, packed_names, plain, quantized
from safetensors.torch import load_file
from small_checkpoints import stored

import narrowfloat as nf
import narrowfloat.torch as nft

pytestmark = pytest.mark.filterwarnings("error:(from|save)_pretrained")
UP = "model.layers.0.mlp.up_proj.weight"
EXPERT = "model.layers.0.mlp.experts.1.up_proj.weight"


def rewritten(tmp_path, kind, change):
    """A checkpoint in our own dialect, whose tensors are a plain one's after `change`."""
    folder = plain(tmp_path, kind)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    nf.save(folder / "model.safetensors", tensors)
    return folder


def pack_all(tensors, part, scheme):
    tensors.update({name: nf.quantize(each, scheme) for name, each in tensors.items() if part in name})


@pytest.mark.parametrize(
    ("kind", "scheme", "dialect", "n_packed"),
    [
        ("llama", "nvfp4", "compressed-tensors", 14),
        ("llama", "fp8_row", "compressed-tensors", 14),
        ("llama", "fp8_tensor", "fp8", 14),
        ("llama", "nvfp4", "modelopt", 14),
        ("llama", "mxfp6", "quark", 14),
        ("llama", "nvfp4", "comfyui", 14),
        ("llama", "mxfp4", "mlx", 14),
        ("gpt_oss", "mxfp4", "gpt-oss", 4),
        ("gpt2", "fp8_row", "narrowfloat", 8),
        ("mixtral", "mxfp8", "modelopt", 14),
        ("qwen3_moe", "nvfp4", "modelopt", 14),
        ("llava", "mxfp8", "narrowfloat", 28),
        ("t5", "amxfp4", "narrowfloat", 18),
    ],
)
def test_each_dialect_gives_the_stock_logits_and_is_written_back_byte_for_byte(
    tmp_path, kind, scheme, dialect, n_packed
):
    source = quantized(tmp_path, kind, scheme, dialect)
    model = nft.from_pretrained(source)
    assert len(packed_names(model)) == n_packed
    assert_matches_stock(model, source)
    model.save_pretrained(tmp_path / "saved")
    assert nf.load(tmp_path / "saved").dialect == dialect
    assert stored(tmp_path / "saved") == stored(source)


@pytest.mark.parametrize(("kind", "scheme"), [("llama", "nvfp4"), ("gpt2", "fp8_row"), ("mixtral", "nvfp4")])
def test_quantizing_while_loading_gives_the_bytes_of_the_command(tmp_path, kind, scheme):
    source = quantized(tmp_path, kind, scheme, exclude=["1.mlp" if kind == "gpt2" else "o_proj"])
    model = nft.from_pretrained(tmp_path / "plain", scheme=scheme, exclude=["1.mlp" if kind == "gpt2" else "o_proj"])
    model.save_pretrained(tmp_path / "saved", dialect="narrowfloat")
    assert stored(tmp_path / "saved") == stored(source)


def test_stacks_are_quantized_while_loading(tmp_path):
    source = quantized(tmp_path, "gpt_oss", "mxfp4", "gpt-oss")
    assert_matches_stock(nft.from_pretrained(tmp_path / "plain", scheme="mxfp4", exclude=["self_attn"]), source)


def test_a_weight_that_transformers_splits_is_dequantized_or_quantized_afterwards(tmp_path):
    source = quantized(tmp_path, "nomic_bert", changes={"auto_class": "AutoModelForMaskedLM", **tiny_models.TEXT})
    with pytest.warns(UserWarning, match=r"Wqkv.weight and 1 more were dequantized \(transformers rearranges it"):
        assert_matches_stock(nft.from_pretrained(source), source)
    model = nft.from_pretrained(tmp_path / "plain", scheme="mxfp8", exclude=["k_proj"])
    assert {name.split(".")[-2] for name in packed_names(model)} & {"q_proj", "k_proj", "v_proj"} == {
        "q_proj",
        "v_proj",
    }
    model.save_pretrained(saved := tmp_path / "saved")
    assert_matches_stock(model, saved)
    assert packed_names(nft.from_pretrained(saved)) == packed_names(model)


def test_llama_4s_experts_stay_packed_and_are_saved(tmp_path):
    changes = {**tiny_models.MOE, "num_local_experts": 2, "intermediate_size_mlp": 128}
    source = quantized(tmp_path, "llama4_text", changes=changes)
    for path, scheme in ((source, None), (tmp_path / "plain", "mxfp4")):
        model = nft.from_pretrained(path, scheme=scheme, dtype=torch.float32)
        assert isinstance(model.model.layers[0].feed_forward.experts, nft.Experts)
        model.save_pretrained(saved := tmp_path / f"saved-{scheme}", dialect="narrowfloat")
        assert_matches_stock(model, saved)


def test_a_plain_checkpoint_loads_as_it_is(tmp_path):
    model = nft.from_pretrained(source := plain(tmp_path, "mixtral"))
    assert not packed_names(model)
    model.save_pretrained(tmp_path / "saved")
    assert stored(tmp_path / "saved") == stored(source)
    assert nf.load(tmp_path / "saved").dialect == "plain"


def test_schemes_are_mixed_and_gate_and_up_keep_their_own_tensor_scales(tmp_path):
    def change(tensors):
        tensors[EXPERT] *= 8
        for part, scheme in (("gate_proj", "nvfp4"), ("up_proj", "nvfp4"), ("down_proj", "mxfp6"), ("q_proj", "mxfp8")):
            pack_all(tensors, part, scheme)

    model = nft.from_pretrained(source := rewritten(tmp_path, "qwen3_moe", change))
    experts = model.model.layers[0].mlp.experts
    assert experts.up_proj.weight.value.tensor_scale[1] > 4 * experts.gate_proj.weight.value.tensor_scale[1]
    assert_matches_stock(model, source)


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_a_tied_embedding_is_packed_once(tmp_path, kind):
    source = quantized(tmp_path, kind, include=["embed_tokens"], changes={"tie_word_embeddings": True})
    at_once = nft.from_pretrained(tmp_path / "plain", scheme="nvfp4", include=["lm_head"])
    for model in (nft.from_pretrained(source), at_once):
        model.tie_weights()
        assert isinstance(model.lm_head.weight, nft.PackedWeight)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_matches_stock(model, source)
        model.save_pretrained(tmp_path / "saved", dialect="narrowfloat")
        assert stored(tmp_path / "saved") == stored(source)


def test_a_head_that_is_stored_is_not_tied_over(tmp_path):
    source = quantized(tmp_path, include=["lm_head"])
    edit(source, tie_word_embeddings=True)
    model = nft.from_pretrained(source)
    model.tie_weights()
    assert "lm_head.weight" in packed_names(model)
    assert_matches_stock(model, source)


def test_the_base_models_prefix_is_added_and_removed(tmp_path):
    source = quantized(tmp_path, "gpt2")
    assert_matches_stock(nft.from_pretrained(source, model_class=transformers.AutoModel), source)
    source = quantized(tmp_path / "base", "gpt2", changes={"auto_class": "AutoModel"})
    assert type(nft.from_pretrained(source)) is transformers.GPT2Model
    assert_matches_stock(nft.from_pretrained(source, model_class=transformers.AutoModelForCausalLM), source)


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_row"])
def test_no_dtype_touches_a_scale_and_generating_dequantizes_nothing(tmp_path, scheme):
    source = quantized(tmp_path, scheme=scheme, dialect="modelopt", changes={"dtype": torch.float16})
    model = nft.from_pretrained(source, dtype="bfloat16", attn_implementation="eager", use_cache=False)
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.bfloat16, "eager", False)
    assert_matches_stock(model, source, 0.03)
    model.half().generate(torch.tensor([[3, 4]]), max_new_tokens=3, min_new_tokens=3)
    assert torch.equal(nf.dequantize(model.get_submodule(UP).value), nf.dequantize(nf.load(source)[UP].to_torch()))
    held = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert held <= 1.05 * (source / "model.safetensors").stat().st_size


def test_what_the_model_keeps_in_float32_stays_so(tmp_path):
    source = quantized(tmp_path, "t5")
    with pytest.warns(UserWarning, match=r"wo.weight and 1 more were dequantized \(the model keeps it in float32"):
        loaded = nft.from_pretrained(source, dtype=torch.float16)
    assert_matches_stock(loaded, source, 0.01)
    for model in (loaded, nft.from_pretrained(tmp_path / "plain", scheme="nvfp4", dtype=torch.float16)):
        block = model.encoder.block[0].layer[1].DenseReluDense
        assert (block.wo.weight.dtype, type(block.wi_0)) == (torch.float32, nft.Linear)


@pytest.mark.parametrize(
    ("kind", "name", "convert", "reason"),
    [
        ("llama", UP, lambda x: nf.quantize(x, "mxfp4", transform=nf.Hadamard(32)), "it is transformed"),
        ("llama", UP, lambda x: nf.cast(x, "float8_e4m3fn"), "it has no scales"),
        ("llama", "model.norm.weight", lambda x: nf.quantize(x, "mxfp4"), "a LlamaRMSNorm"),
        ("llama", "model.embed_tokens.weight", lambda x: nf.quantize(x, "mxfp4", axis=0), "it is blocked along its"),
        ("qwen3_moe", EXPERT, lambda x: nf.quantize(x, "mxfp4"), "only some"),
    ],
)
def test_what_cannot_be_packed_is_dequantized_with_a_warning(tmp_path, kind, name, convert, reason):
    source = rewritten(tmp_path, kind, lambda tensors: tensors.update({name: convert(tensors[name])}))
    with pytest.warns(UserWarning, match=rf"{name} was dequantized \({reason}"):
        model = nft.from_pretrained(source)
    assert_matches_stock(model, source)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("llama", lambda each: each.pop(UP), f"{UP} is missing"),
        ("llama", lambda each: each.update({"more.weight": each[UP]}), "more.weight is unexpected"),
        ("llama", lambda each: each.update({UP: each[UP][:64]}), r"has the shape \(64, 128\)"),
        ("llama", lambda each: each.update({"model.norm.weight": torch.ones(3)}), "norm.weight is of the wrong shape"),
        ("llama", lambda each: each.update({UP.removeprefix("model."): each[UP]}), "the checkpoint's 2 are not"),
        ("qwen3_moe", lambda each: each.pop(EXPERT), "made of 8 tensors, but the checkpoint's 7"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, kind, change, message):
    source = rewritten(tmp_path, kind, lambda tensors: (pack_all(tensors, "_proj", "mxfp4"), change(tensors)))
    with pytest.raises(nf.Error, match=message):
        nft.from_pretrained(source)


def test_bad_arguments_are_refused(tmp_path):
    source = quantized(tmp_path)
    edit(tmp_path / "plain", lambda tensors: tensors[UP][3].fill_(torch.nan))
    for folder, arguments, message in [
        (source, {"scheme": "mxfp4"}, "already quantized"),
        (source, {"exclude": ["mlp"]}, "pass a scheme"),
        (source, {"dtype": torch.int8}, "unknown dtype"),
        (source, {"device_map": "auto"}, "pass device="),
        (source, {"model_class": transformers.AutoModelForMaskedLM}, "no model for 'llama'"),
        (source, {"model_class": transformers.AutoModelForSequenceClassification}, "score.weight is missing"),
        (tmp_path / "plain", {"scheme": "mxfp4"}, f"{UP} holds NaN"),
        (tmp_path / "plain", {"scheme": "mxfp4", "exclude": ["*"]}, "left to quantize"),
    ]:
        with pytest.raises(nf.Error, match=message):
            nft.from_pretrained(folder, **arguments)


def test_scales_are_not_ignored_by_reading_as_plain(tmp_path):
    with pytest.raises(nf.Error, match="its scales would not be applied"):
        nft.from_pretrained(quantized(tmp_path, scheme="fp8_row", dialect="modelopt"), dialect="plain")


def test_a_lone_file_needs_a_config(tmp_path):
    source = quantized(tmp_path, dialect="comfyui")
    (lone := tmp_path / "lone.safetensors").write_bytes((source / "model.safetensors").read_bytes())
    with pytest.raises(nf.Error, match="pass config="):
        nft.from_pretrained(lone)
    assert_matches_stock(nft.from_pretrained(lone, config=transformers.AutoConfig.from_pretrained(source)), source)


def test_copies_save_themselves(tmp_path):
    model = nft.from_pretrained(quantized(tmp_path))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.model.norm.weight.data.fill_(3)
        twin.save_pretrained(tmp_path / "saved")
        assert (nf.load(tmp_path / "saved")["model.norm.weight"] == 3).all()


MEMORY = """
import pathlib, sys, threading
import narrowfloat.torch as nft
assert "transformers" not in sys.modules

def anonymous():
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])

def watch():
    while not done.wait(0.001):
        seen.append(anonymous())

small, large, packed = sys.argv[1:]
nft.from_pretrained(small, scheme="mxfp4")
done, seen = threading.Event(), [anonymous()]
threading.Thread(target=watch, daemon=True).start()
model = nft.from_pretrained(large, scheme="mxfp4", dtype="float32")
model.save_pretrained(packed)
del model
__import__("gc").collect()
model = nft.from_pretrained(packed, dtype="float32")
print(max(*seen, anonymous()) - seen[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_dequantized_model_is_never_held(tmp_path):
    small = plain(tmp_path / "small", "qwen3_moe")
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 8, "num_hidden_layers": 8}
    large = plain(tmp_path, "qwen3_moe", torch.bfloat16, **sizes)
    run = subprocess.run([sys.executable, "-c", MEMORY, small, large, tmp_path / "out"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) < 0.6 * (large / "model.safetensors").stat().st_size
