"""Packed diffusers models compute what stock ones do with the same values."""

import copy
import inspect
import re
import sys

import accelerate
import diffusers
import pytest
import tiny_diffusion as tiny
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint
from narrowfloat.torch.integrations.diffusers import layer

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny.flux().save_pretrained(folder := tmp_path_factory.mktemp("flux"))
    return folder


@pytest.fixture(scope="module")
def folder(source, tmp_path_factory):
    return quantize_checkpoint(source, "nvfp4", tmp_path_factory.mktemp("out"), dialect="narrowfloat").output


def packed(model):
    return {name for name, each in model.named_modules() if isinstance(each, layer.PackedLinear)}


def test_a_loaded_model_is_packed_and_computes_with_the_stored_values(source, folder):
    model = nft.from_pretrained(folder)
    assert type(model) is diffusers.FluxTransformer2DModel
    assert len(packed(model)) == 12 + 2 * 5
    assert sum(each.nbytes for each in model.parameters()) == sum(e.nbytes for e in nf.load(folder).entries.values())
    torch.testing.assert_close(tiny.step(model), tiny.step(tiny.with_values(tiny.flux(), folder)), **CLOSE)
    nft.quantize_model(in_memory := tiny.flux(), "nvfp4")
    for other in (nft.from_pretrained(source, scheme="nvfp4"), in_memory, copy.deepcopy(model)):
        assert torch.equal(tiny.step(other), tiny.step(model))
    assert model.to(torch.bfloat16).transformer_blocks[0].attn.to_q.weight.dtype == torch.bfloat16


def test_modulation_is_quantized_on_request(source, folder):
    added = packed(nft.from_pretrained(source, scheme="nvfp4", include=["modulation"])) - packed(
        nft.from_pretrained(folder)
    )
    assert added == {
        *(f"transformer_blocks.0.{norm}.linear" for norm in ("norm1", "norm1_context")),
        *(f"single_transformer_blocks.{index}.norm.linear" for index in (0, 1)),
    }


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8", "fp8_tensor"])
def test_a_comfyui_file_loads_with_and_without_our_config(source, tmp_path, scheme):
    out = quantize_checkpoint(source, scheme, tmp_path / "comfy", dialect="comfyui").output
    floats = convert_checkpoint(out, "float32", tmp_path / "floats").output
    wanted = tiny.step(diffusers.FluxTransformer2DModel.from_pretrained(floats))
    assert (wanted - tiny.step(tiny.flux())).norm() < 0.1 * wanted.norm()
    ours = (out / "model.safetensors").rename(tmp_path / "ours.safetensors")
    stored = load_file(ours).items()
    makers = {"model.diffusion_model." + name.replace("_norm.weight", "_norm.scale"): each for name, each in stored}
    save_file(makers, tmp_path / "makers.safetensors")
    for path in (ours, tmp_path / "makers.safetensors"):
        model = nft.from_pretrained(path)
        assert len(packed(model)) == 22
        torch.testing.assert_close(tiny.step(model), wanted, **CLOSE)
    with pytest.raises(KeyError, match=r"query_norm\.scale"):  # or it would drop the scales
        diffusers.FluxTransformer2DModel.from_single_file(str(ours), config=str(source))


@pytest.fixture(scope="module")
def original(source, tmp_path_factory):
    """Flux's tensors under their original names."""
    return tiny.values(quantize_checkpoint(source, "mxfp8", tmp_path_factory.mktemp("out"), dialect="comfyui").output)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_single_file_keeps_the_layers_that_its_folder_keeps(original, folder, tmp_path, prefix):
    save_file({prefix + name: each for name, each in original.items()}, tmp_path / "a.safetensors")
    out = quantize_checkpoint(tmp_path / "a.safetensors", "nvfp4", tmp_path / "out", dialect="comfyui").output
    assert packed(nft.from_pretrained(out)) == packed(nft.from_pretrained(folder))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_file_that_was_only_cast_to_fp8_stays_packed(original, tmp_path, dtype):
    save_file(cast := {name: each.to(dtype) for name, each in original.items()}, tmp_path / "cast.safetensors")
    save_file({name: each.float() for name, each in cast.items()}, tmp_path / "wide.safetensors")
    model, wide = (nft.from_pretrained(tmp_path / f"{name}.safetensors", dtype="float32") for name in ("cast", "wide"))
    assert packed(model) == {name for name, each in wide.named_modules() if isinstance(each, torch.nn.Linear)}
    torch.testing.assert_close(tiny.step(model), tiny.step(wide), **CLOSE)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(tiny.step(nft.from_pretrained(tmp_path / "saved")), tiny.step(model))


def test_wan_s_timesteps_survive_a_quantized_time_embedder(tmp_path):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 1, "attention_head_dim": 32, "text_dim": 32, "ffn_dim": 64, "num_layers": 1}
    (stock := diffusers.WanTransformer3DModel(**sizes).eval()).save_pretrained(tmp_path / "source")
    out = quantize_checkpoint(tmp_path / "source", "fp8_tensor", tmp_path / "out", include=["time_embedder"]).output
    with pytest.warns(UserWarning, match="time_embedder.*were dequantized"):
        model = nft.from_pretrained(out)
    inputs = torch.randn(1, 16, 1, 4, 4), torch.tensor([500]), torch.randn(1, 8, 32)
    torch.testing.assert_close(model(*inputs).sample, tiny.with_values(stock, out)(*inputs).sample, **CLOSE)
    wanted = stock(*inputs).sample
    nft.quantize_model(stock, "fp8_tensor", include=["time_embedder"])
    assert (stock(*inputs).sample - wanted).norm() < 0.05 * wanted.norm()


def test_our_own_modelopt_nvfp4_loads(source, folder, tmp_path):
    model = nft.from_pretrained(quantize_checkpoint(source, "nvfp4", tmp_path / "out", dialect="modelopt").output)
    torch.testing.assert_close(tiny.step(model), tiny.step(nft.from_pretrained(folder)), **CLOSE)


def test_diffusers_own_configs_and_classes_are_understood(folder):
    for options in ({"config": tiny.flux().config}, {"model_class": diffusers.AutoModel}):
        assert type(nft.from_pretrained(folder, **options)) is diffusers.FluxTransformer2DModel
    with pytest.raises(nf.Error, match="load_config"):
        nft.from_pretrained(folder, config=str(folder))
    with pytest.raises(nf.Error, match="pass a model's class"):
        nft.from_pretrained(folder, model_class=diffusers.FluxPipeline)


def test_other_single_files_are_renamed_by_diffusers_own_converter(tmp_path):
    kind = diffusers.Flux2Transformer2DModel
    torch.manual_seed(0)
    shapes = {"img_in": (32, 16), "txt_in": (32, 32), "final_layer.linear": (16, 32)}
    shapes |= {"time_in.in_layer": (32, 256), "time_in.out_layer": (32, 32), "final_layer.adaLN_modulation.1": (64, 32)}
    shapes |= {"single_stream_modulation.lin": (96, 32)}
    tensors = {}
    for stream in ("img", "txt"):
        block = f"double_blocks.0.{stream}"
        shapes |= {f"double_stream_modulation_{stream}.lin": (192, 32), f"{block}_attn.qkv": (96, 32)}
        shapes |= {f"{block}_attn.proj": (32, 32), f"{block}_mlp.0": (192, 32), f"{block}_mlp.2": (32, 96)}
        tensors |= {f"{block}_attn.norm.{each}_norm.scale": torch.randn(32) for each in ("query", "key")}
    save_file(
        tensors | {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}, tmp_path / "a.safetensors"
    )
    options = {"dialect": "comfyui", "include": ["adaLN_modulation.1"]}
    out = quantize_checkpoint(tmp_path / "a.safetensors", "nvfp4", tmp_path / "out", **options).output
    config = {"in_channels": 16, "num_layers": 1, "num_single_layers": 0, "attention_head_dim": 32}
    config |= {"num_attention_heads": 1, "joint_attention_dim": 32, "guidance_embeds": False}
    model = nft.from_pretrained(out, model_class=kind, config=config)
    assert {"transformer_blocks.0.attn.to_k", "norm_out.linear"} <= packed(model)
    for name, wanted in single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers(tiny.values(out)).items():
        assert torch.equal(model.get_submodule(name.removesuffix(".weight")).weight.data, wanted), name


def test_a_checkpoint_that_does_not_fit_is_refused(folder):
    with pytest.raises(nf.CheckpointError, match=r"lacks 'transformer_blocks\.1\."):
        nft.from_pretrained(folder, num_layers=2)
    with pytest.raises(nf.CheckpointError, match=r"unexpected tensor 'single_transformer_blocks\.1\."):
        nft.from_pretrained(folder, num_single_layers=1)
    with pytest.raises(nf.Error, match="pass dtype="):
        nft.from_pretrained(folder, torch_dtype=torch.float32)


def test_an_old_diffusers_gets_one_error(folder, monkeypatch):
    monkeypatch.setattr(sys.modules["diffusers"], "__version__", "0.30.0")
    with pytest.raises(nf.Error, match=r"needs diffusers 0\.44 or later, not 0\.30\.0"):
        nft.from_pretrained(folder)


def test_lora_adds_its_change_and_is_not_fused(folder, tmp_path):
    stock, pipe = tiny.with_values(tiny.flux(), folder), tiny.pipeline(nft.from_pretrained(folder))
    before = tiny.picture(pipe)
    for name, change in tiny.lora(tmp_path).items():
        stock.get_parameter(name).data += change
    pipe.load_lora_weights(tmp_path)
    with pytest.raises(nf.Error, match="leave the adapter unfused"):
        pipe.fuse_lora(lora_scale=0.5)
    with pytest.raises(nf.Error, match="has an adapter"):
        pipe.transformer.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(tiny.picture(pipe), tiny.picture(tiny.pipeline(stock)), **CLOSE)
    assert not torch.allclose(tiny.picture(pipe), before, atol=1e-2)
    pipe.unload_lora_weights()
    assert torch.equal(tiny.picture(pipe), before)


def test_sequential_offloading_takes_the_packed_bytes_too(folder):
    wanted = tiny.step(model := nft.from_pretrained(folder))
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert torch.equal(tiny.step(model), wanted)
    assert all(each.is_meta for each in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("kind", ["leaf_level", "block_level"])
def test_group_offloading_to_disk(folder, tmp_path, kind):
    wanted = tiny.step(model := nft.from_pretrained(folder))
    cpu = torch.device("cpu")
    model.enable_group_offload(cpu, cpu, kind, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    for _ in range(2):
        torch.testing.assert_close(tiny.step(model), wanted, **CLOSE)
    with pytest.raises(nf.Error, match="offloaded to disk"):
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize(("scheme", "activations"), [("nvfp4", None), ("fp8_row", "fp8_row")])
def test_it_compiles_without_graph_breaks(source, scheme, activations):
    wanted = tiny.step(model := nft.from_pretrained(source, scheme=scheme, activations=activations))
    torch.compiler.reset()
    model.single_transformer_blocks[0].compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(tiny.step(model), wanted, **CLOSE)


def test_the_compiled_form_of_fp8_rows_is_our_operator():
    torch.manual_seed(0)
    x, bias = torch.randn(2, 8, 64).bfloat16() * torch.rand(2, 8, 1).bfloat16(), torch.randn(32).bfloat16()
    x[0, 0] = 0
    weight = nft.PackedWeight(nf.quantize(torch.randn(32, 64), "fp8_row"))
    found = torch.compile(layer.fp8_row_linear, fullgraph=True, backend="eager")(
        x, weight.elements, weight.scales, bias
    )
    torch.testing.assert_close(found, nf.linear(x, weight.value, bias, activations="fp8_row"))


def test_a_pipeline_saves_back_over_its_own_folder(folder, tmp_path):
    pipe = tiny.pipeline(nft.from_pretrained(folder))
    pipe.save_pretrained(tmp_path, max_shard_size="500KB")
    nft.from_pretrained(tmp_path / "transformer").save_pretrained(tmp_path / "transformer")
    assert len(list((tmp_path / "transformer").glob("diffusion_pytorch_model*"))) == 1
    torch.testing.assert_close(tiny.values(tmp_path / "transformer"), tiny.values(folder), rtol=0, atol=0)
    absent = dict.fromkeys(("text_encoder", "tokenizer", "tokenizer_2"))
    with pytest.raises(ValueError, match="narrowfloat"):
        diffusers.FluxPipeline.from_pretrained(tmp_path, **absent)
    nft.save_pretrained(pipe.transformer, tmp_path / "comfy", dialect="comfyui")
    again = diffusers.FluxPipeline.from_pretrained(
        tmp_path, transformer=nft.from_pretrained(tmp_path / "comfy"), **absent
    )
    assert torch.equal(tiny.picture(again), tiny.picture(pipe))


def test_a_bad_shard_size_is_named(folder, tmp_path):
    with pytest.raises(nf.InvalidValueError, match="max_shard_size is 'large'"):
        nft.from_pretrained(folder).save_pretrained(tmp_path, max_shard_size="large")


def test_a_state_dict_loads_only_into_the_same_scheme(source, folder):
    model, state = (
        nft.from_pretrained(source, scheme="nvfp4", scale_rule="four_over_six"),
        nft.from_pretrained(folder).state_dict(),
    )
    model.load_state_dict(state)
    assert torch.equal(tiny.step(model), tiny.step(nft.from_pretrained(folder)))
    with pytest.raises(RuntimeError, match="is packed as"):
        nft.from_pretrained(source, scheme="mxfp4").load_state_dict(state)


_SMALL = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1, "num_attention_heads": 1}
_SMALL |= {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "attention_head_dim": 32, "num_key_value_heads": 1}
_SMALL |= dict.fromkeys(("joint_attention_dim", "text_embed_dim", "text_dim", "caption_channels", "ffn_dim"), 32)
_SMALL |= dict.fromkeys(("caption_projection_dim", "cross_attention_dim", "hidden_size", "pooled_projection_dim"), 32)
_SMALL |= {"num_kv_heads": 1, "num_cross_attention_heads": 1, "cross_attention_head_dim": 32, "sample_size": 8}
_SMALL |= dict.fromkeys(("pos_embed_max_size", "approximator_hidden_dim", "time_embed_dim", "num_embeds_ada_norm"), 16)
CLASSES = (
    *("AllegroTransformer3DModel", "AuraFlowTransformer2DModel", "BriaTransformer2DModel", "ChromaTransformer2DModel"),
    *("CogVideoXTransformer3DModel", "CogView3PlusTransformer2DModel", "CogView4Transformer2DModel"),
    *("CosmosTransformer3DModel", "DiTTransformer2DModel", "Flux2Transformer2DModel", "HunyuanImageTransformer2DModel"),
    *("HunyuanVideoTransformer3DModel", "LTXVideoTransformer3DModel", "Lumina2Transformer2DModel"),
    *(
        "MochiTransformer3DModel",
        "OvisImageTransformer2DModel",
        "PixArtTransformer2DModel",
        "QwenImageTransformer2DModel",
    ),
    *("SD3Transformer2DModel", "SanaTransformer2DModel", "SkyReelsV2Transformer3DModel", "WanTransformer3DModel"),
)


@pytest.mark.parametrize("name", CLASSES)
def test_any_transformer_packs_its_attention_and_feed_forward_layers(tmp_path, name):
    kind = getattr(diffusers, name)
    stock = kind(**{key: value for key, value in _SMALL.items() if key in inspect.signature(kind).parameters})
    stock.save_pretrained(tmp_path / "source")
    out = quantize_checkpoint(tmp_path / "source", "fp8_row", tmp_path / "out").output
    model = nft.from_pretrained(out, dtype="bfloat16")

    def is_wanted(path):
        """Goes by the types of the modules around a layer, where the product goes by names."""
        parts = path.split(".")
        kinds = [type(stock.get_submodule(".".join(parts[:depth]))).__name__ for depth in range(1, len(parts))]
        is_in_block = kinds[:1] == ["ModuleList"] and "Block" in kinds[1]
        is_direct = len(kinds) == 2 and is_in_block and "modulation" not in path
        return is_in_block and (is_direct or any(re.search("Attention|FeedForward", each) for each in kinds[2:]))

    linear = [path for path, each in stock.named_modules() if isinstance(each, torch.nn.Linear)]
    assert packed(model) == set(filter(is_wanted, linear)) != set()
    assert set(nft.quantize_model(stock, "fp8_row").quantized) == packed(model)
    floats = convert_checkpoint(out, "float32", tmp_path / "floats").output
    expanded = kind.from_pretrained(floats, dtype=torch.bfloat16)
    for path, wanted in (*expanded.named_parameters(), *expanded.named_buffers()):
        owner, _, attribute = path.rpartition(".")
        torch.testing.assert_close(getattr(model.get_submodule(owner), attribute).data.clone(), wanted, rtol=0, atol=0)
