"""A save deletes only what it replaces, writes the model's own tokenizer, and leaves no folder that loads wrongly."""

import json
import shutil

import diffusers
import pytest
import sentence_transformers
import tiny_models
import tokenizers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules as stages

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def source(folder, word="cat", kind="llama", **changes):
    """A model whose tokenizer knows one `word`."""
    tiny_models.save(folder, kind, **changes)
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "?": 1, "!": 2, word: 3}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="<pad>").save_pretrained(folder)
    return folder


def packed(folder, scheme="mxfp4"):
    return nft.from_pretrained(folder, scheme=scheme)


def word_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("kind", "scheme"), [("llama", "fp8_row"), ("llama", "nvfp4"), ("qwen3_moe", "mxfp4")])
def test_a_default_save_loads_in_stock_transformers_with_its_own_values(tmp_path, kind, scheme, dtype):
    original = tiny_models.build(kind, dtype)
    original.model.layers[0].self_attn.o_proj.weight.data *= 1e-3  # whose FP8 scales underflow in float16
    original.save_pretrained(tmp_path / "source")
    model = packed(tmp_path / "source", scheme)
    assert model.save_pretrained(tmp_path / "out").loaders[0] == "transformers"
    stock = tiny_models.load(transformers.AutoModelForCausalLM, tmp_path / "out")
    torch.testing.assert_close(tiny_models.run(stock), tiny_models.run(model), atol=0.02, rtol=0.02)
    found, expected = (each.model.layers[0].self_attn.o_proj.weight for each in (stock, model))
    torch.testing.assert_close(found, expected.dequantize(), atol=1e-7, rtol=2**-7 if scheme == "nvfp4" else 0)


def test_experts_that_transformers_never_loads_are_saved_for_vllm(tmp_path):
    model = tiny_models.build("granitemoe", **tiny_models.MOE)
    nft.quantize_model(model, "fp8_row")
    out = tmp_path / "out"
    assert model.save_pretrained(out).loaders == ("vllm",)
    with pytest.raises(ValueError, match="transformers would load wrong values"):
        transformers.AutoModelForCausalLM.from_pretrained(out)
    assert torch.equal(tiny_models.run(nft.from_pretrained(out)), tiny_models.run(model))


@pytest.mark.parametrize(("kind", "scheme"), [("qwen3_moe", "nvfp4"), ("gpt2", "fp8_row")])
def test_what_transformers_would_misread_is_refused_or_saved_so_that_it_raises(tmp_path, kind, scheme):
    model = tiny_models.build(kind)
    nft.quantize_model(model, scheme)
    with pytest.raises(nf.CheckpointError, match="dialect='narrowfloat'"):
        model.save_pretrained(out := tmp_path / "out", dialect="compressed-tensors")
    assert not out.exists()
    assert model.save_pretrained(out).loaders == ("narrowfloat",)
    with pytest.raises(ValueError, match="transformers would load wrong values"):
        transformers.AutoModelForCausalLM.from_pretrained(out)
    assert torch.equal(tiny_models.run(nft.from_pretrained(out)), tiny_models.run(model))


def test_the_loaders_choose_the_dialect(tmp_path):
    model = packed(source(tmp_path / "source", kind="qwen3_moe"), "nvfp4")
    for loader, dialect in [("vllm", "compressed-tensors"), ("mlx-lm", None), ("narrowfloat", "narrowfloat")]:
        if dialect:
            assert model.save_pretrained(tmp_path / loader, loaders=[loader]).target == dialect
        else:
            with pytest.raises(nf.CheckpointError, match="would lose precision"):
                model.save_pretrained(tmp_path / loader, loaders=[loader])


@pytest.mark.parametrize("has_model", [False, True])
def test_unrelated_files_stay(tmp_path, has_model):
    model, out = packed(source(tmp_path / "source")), tmp_path / "out"
    shutil.copytree(source(tmp_path / "other", "dog"), out) if has_model else out.mkdir()
    names = ["model.gguf", "model-best-of-3.safetensors", "model-00001-of-00002.fp16.safetensors", "dict.txt"]
    for name in (*names, "README.md"):
        (out / name).write_text(name)
    model.save_pretrained(out)
    assert all((out / name).read_text() == name for name in (*names, "README.md"))
    assert word_in(out) == "cat" and torch.equal(tiny_models.run(nft.from_pretrained(out)), tiny_models.run(model))


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {"dialect": "gguf"}, "another format, model.safetensors"),
        ({"model.safetensors": None, "pytorch_model.bin": "PK"}, {}, "another format, pytorch_model.bin"),
        ({"model.safetensors": None, "config.json": None, "model.gguf": "GGUF"}, {}, "the tokenizer of another model"),
        ({"model.safetensors": None, "narrowfloat_calibration.json": "{}"}, {}, "belongs to another model"),
        ({"model.safetensors": None, "diffusion_pytorch_model.safetensors": "x"}, {}, "another format, diffusion"),
        ({"model.safetensors": None, "config.json": None}, {}, "the tokenizer of another model"),
        ({"model.safetensors": None, "config.json": '{"lr": 1}'}, {}, "is not a model's config"),
        ({"adapter_config.json": "{}"}, {}, "holds a PEFT adapter"),
        ({"modules.json": "[1]"}, {}, "this model has another file of that name"),
    ],
)
def test_a_folder_that_would_lose_a_model_or_change_this_one_is_refused(tmp_path, files, options, message):
    (source(tmp_path / "source") / "modules.json").write_text("[]")
    out = source(tmp_path / "out", "dog")
    for name, text in files.items():
        (out / name).write_text(text) if text else (out / name).unlink()
    model = packed(tmp_path / "source")
    before = contents(out)
    with pytest.raises(nf.CheckpointError, match=message):
        model.save_pretrained(out, **options)
    assert contents(out) == before


def test_a_second_model_brings_its_own_tokenizer_or_none(tmp_path):
    (source(tmp_path / "a", "cat") / "chat_template.jinja").write_text("A's")
    first, second, out = packed(tmp_path / "a"), packed(source(tmp_path / "b", "dog")), tmp_path / "out"
    for model, word in ((first, "cat"), (second, "dog"), (first, "cat"), (second, "dog")):
        model.save_pretrained(out)
        assert word_in(out) == word and (out / "chat_template.jinja").exists() == (word == "cat")
    encoder = tiny_models.build("bert")
    nft.quantize_model(encoder, "fp8_row")
    assert "No tokenizer" in encoder.save_pretrained(out).notes[-1]
    assert set(contents(out)) == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("load", [nft.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained])
def test_a_model_quantized_after_loading_keeps_its_source_s_tokenizer(tmp_path, load):
    model = load(source(tmp_path / "source"))
    nft.quantize_model(model, "mxfp4")
    source(tmp_path / "source", "dog")  # the folder now holds another model
    model.save_pretrained(tmp_path / "out")
    assert word_in(tmp_path / "out") == "cat"


def test_a_script_that_saves_its_own_tokenizer_first_can_be_run_again(tmp_path):
    source(tmp_path / "source")
    for _ in range(2):
        model, tokenizer = packed(tmp_path / "source"), nft.load_tokenizer(tmp_path / "source")
        tokenizer.add_tokens(["new"])
        tokenizer.save_pretrained(tmp_path / "out")
        model.save_pretrained(tmp_path / "out")
        assert "new" in transformers.AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab()


def test_a_model_does_not_inherit_another_s_pipeline(tmp_path):
    (source(tmp_path / "out") / "modules.json").write_text("[]")
    with pytest.raises(nf.CheckpointError, match="would add that model's pipeline modules"):
        packed(source(tmp_path / "source")).save_pretrained(tmp_path / "out")


def test_a_model_that_transformers_loaded_from_the_hub_keeps_its_folder(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    nft.quantize_model(model, "fp8_row")
    model.save_pretrained(tmp_path)
    assert float(embed(tmp_path) @ embed(name).T) > 0.99


@pytest.mark.parametrize("load", [nft.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained])
def test_the_whole_folder_comes_along(tmp_path, load):
    (source(tmp_path / "source") / "assets").mkdir()
    (tmp_path / "source/assets/card.txt").write_text("kept")
    (tmp_path / "source/pytorch_model.bin").write_text("PK")
    nft.quantize_model(model := load(tmp_path / "source"), "mxfp4")
    report = model.save_pretrained(tmp_path / "out")
    assert contents(tmp_path / "out").keys() == contents(tmp_path / "source").keys() - {"pytorch_model.bin"}
    assert list(report.left_out) == ["pytorch_model.bin"]


def test_an_adapter_beside_a_model_is_refused_with_a_remedy_that_gives_transformers_result(tmp_path):
    folder = source(tmp_path / "source", dtype=torch.float32)
    nft.add_lora(nft.from_pretrained(folder), r=2, init_lora_weights=False).save_pretrained(folder)
    for call in (
        lambda: nft.from_pretrained(folder),
        lambda: quantize_checkpoint(folder, "mxfp4", tmp_path / "out"),
        lambda: convert_checkpoint(folder, "bfloat16", tmp_path / "out"),
    ):
        with pytest.raises(nf.CheckpointError, match=r"holds a PEFT adapter.*model\.safetensors.*add_lora"):
            call()
    model = nft.add_lora(nft.from_pretrained(folder / "model.safetensors"), folder)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(tiny_models.run(model), tiny_models.run(stock))
    report = quantize_checkpoint(folder / "model.safetensors", "mxfp4", tmp_path / "out")
    assert "adapter_config.json" in report.left_out and not list(report.output.glob("adapter*"))


def test_floats_from_our_own_save_are_quantized_as_they_load(tmp_path):
    folder = source(tmp_path / "source")
    expected = tiny_models.run(packed(folder))
    nf.save(folder / "model.safetensors", nf.load(folder))
    assert torch.equal(tiny_models.run(packed(folder)), expected)


def embedder(folder):
    source(folder, kind="bert", dtype=torch.float32, auto_class="AutoModel")
    parts = [stages.Transformer(str(folder)), stages.Pooling(128, "cls"), stages.Dense(128, 32), stages.Normalize()]
    return sentence_transformers.SentenceTransformer(modules=parts, device="cpu")


def embed(folder):
    return sentence_transformers.SentenceTransformer(str(folder), device="cpu").encode(["cat"], convert_to_tensor=True)


def test_sentence_transformers_gets_the_same_pipeline_from_quantize(tmp_path):
    embedder(tmp_path / "bert").save(str(tmp_path / "source"), create_model_card=False)
    quantize_checkpoint(tmp_path / "source", "fp8_row", tmp_path / "out")
    torch.testing.assert_close(embed(tmp_path / "out"), embed(tmp_path / "source"), atol=0.02, rtol=0)


def test_sentence_transformers_saves_the_model_or_raises(tmp_path):
    model = embedder(tmp_path / "bert")
    nft.quantize_model(model, "fp8_row", exclude=["2.linear"])
    model.save(str(tmp_path / "out"), create_model_card=False)
    torch.testing.assert_close(embed(tmp_path / "out"), model.encode(["cat"], convert_to_tensor=True))
    nft.quantize_model(model, "fp8_row")
    with pytest.raises(nf.Error, match="sentence_transformers cannot save"):
        model.save(str(tmp_path / "again"), create_model_card=False)


def test_sentence_transformers_does_not_save_what_stock_transformers_cannot_load(tmp_path):
    model = embedder(tmp_path / "bert")
    nft.quantize_model(model, "amxfp4", exclude=["2.linear"])
    with pytest.raises(nf.CheckpointError, match="cannot hold"):
        model.save(str(tmp_path / "out"), create_model_card=False)


def test_other_libraries_raise_instead_of_saving_codes_as_weights(tmp_path):
    prior, llama = diffusers.PriorTransformer(2, 16, 1, 32, 4), tiny_models.build("llama")
    nft.quantize_model(prior.transformer_blocks[0], "fp8_row")
    nft.quantize_model(llama.model.layers[0], "fp8_row")  # which cannot know its parent
    for model, library in ((prior, "diffusers"), (llama, "transformers")):
        with pytest.raises(nf.Error, match=f"{library} cannot save"):
            model.save_pretrained(tmp_path / library)
        assert not list(tmp_path.rglob("*.safetensors"))
    nft.save_pretrained(llama, tmp_path / "ours")
    assert json.loads((tmp_path / "ours/config.json").read_text())["quantization_config"]
    assert torch.equal(tiny_models.run(nft.from_pretrained(tmp_path / "ours")), tiny_models.run(llama))
