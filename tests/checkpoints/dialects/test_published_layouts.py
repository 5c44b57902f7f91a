"""Small files in the layouts that makers publish. The values that they stand for are computed here, with torch."""

import json
import pickle
import warnings

import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import compare_checkpoints, convert_checkpoint, inspect_checkpoint

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
LAYER = "model.layers.0"
UP, QKV, TABLE = f"{LAYER}.mlp.up_proj", f"{LAYER}.self_attn.qkv_proj", f"{LAYER}.ple.ngram_embedding"
EXPERTS = f"{LAYER}.mlp.experts"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(1)


def spread(scales, shape, block):
    rows, columns = (torch.arange(length) // size for length, size in zip(shape[-2:], block, strict=True))
    return scales[..., rows, :][..., columns]


def block_scales(shape, block, is_exponent):
    grid = (*shape[:-2], *(-(-length // size) for length, size in zip(shape[-2:], block, strict=True)))
    exponents = torch.randint(117, 122, grid, dtype=torch.uint8)
    factors = 2.0 ** (exponents.float() - 127) if is_exponent else torch.empty(grid).uniform_(0.002, 0.01)
    return exponents if is_exponent else factors, spread(factors, shape, block)


def fp8(shape, block=(128, 128), is_exponent=False):
    """Returns codes, scales and values."""
    codes, (scales, factors) = (8 * torch.randn(shape)).to(torch.float8_e4m3fn), block_scales(shape, block, is_exponent)
    return codes, scales, codes.float() * factors


def e2m1(shape):
    codes = torch.randint(0, 16, shape, dtype=torch.uint8)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[(codes & 7).long()]
    return codes[..., 0::2] + 16 * codes[..., 1::2], torch.where(codes > 7, -magnitudes, magnitudes)


def mxfp4(shape):
    (packed, values), (scales, factors) = e2m1(shape), block_scales(shape, (1, 32), True)
    return packed, scales, values * factors


def nvfp4(shape):
    """The tensor scale is 2**-9."""
    (packed, values), scales = e2m1(shape), (1 + torch.rand(*shape[:-1], shape[-1] // 16)).to(torch.float8_e4m3fn)
    return packed, scales, values * spread(scales.float(), shape, (1, 16)) / 512


def affine(shape):
    levels, grid = torch.randint(0, 256, shape, dtype=torch.uint8), (*shape[:-1], shape[-1] // 32)
    steps, offsets = (torch.rand(grid) / 999).bfloat16(), (torch.rand(grid) / -9).bfloat16()
    values = levels * spread(steps.float(), shape, (1, 32)) + spread(offsets.float(), shape, (1, 32))
    return {"weight": levels.view(torch.uint32), "scales": steps, "biases": offsets}, values


class Files:
    """The stored tensors, and the values of the unquantized model."""

    def __init__(self, tensors=()):
        self.stored, self.values = dict(tensors), dict(tensors)

    def add(self, name, scales_name, weight):
        self.stored[name], self.stored[scales_name], self.values[name] = weight
        return self

    def linear(self, module, weight, scales="weight_scale_inv", **others):
        self.stored |= {f"{module}.{last}": torch.tensor(value) for last, value in others.items()}
        return self.add(f"{module}.weight", f"{module}.{scales}", weight)

    def table(self, module, heights, width):
        self.stored[f"{module}.weight_scale"] = torch.tensor([2**-7], dtype=torch.bfloat16)
        for number, height in enumerate(heights):
            self.stored[name := f"{module}.shard_{number}.weight"] = fp8((height, width))[0]
            self.values[name] = self.stored[name].float() / 128
        return self

    def write(self, folder, config, modelopt=None):
        folder.mkdir(exist_ok=True)
        save_file({name: each.contiguous() for name, each in self.stored.items()}, folder / "model.safetensors")
        if config:
            (folder / "config.json").write_text(json.dumps(config))
        if modelopt:
            (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": modelopt}))
        return folder


def said(quantization=FP8, **config):
    return {"model_type": "acme", "quantization_config": quantization, **config}


def assert_expands(source, expected, output):
    convert_checkpoint(source, "float32", output)
    torch.testing.assert_close(load_file(output / "model.safetensors"), expected, rtol=2**-22, atol=0)


def in_shards(count, height):
    return [torch.cat(each) for each in zip(*(fp8((height, 256)) for _ in range(count)), strict=True)]


def mixed_fp8():
    files = Files().linear(UP, fp8((192, 256)), "scale").table(TABLE, (5, 5, 3), 48)
    files.linear(f"{LAYER}.engram.embed", fp8((7, 64), (1, 32), True), "scale")
    codes, scales, values = fp8((9, 160), (1, 160))
    files.linear(f"{LAYER}.engram.embedding", (codes, scales[:, 0], values))
    return files.linear(f"{EXPERTS}.0.w1", mxfp4((8, 64)), "weight_scale")


def with_nvfp4_experts(files):
    return files.linear(f"{EXPERTS}.0.w2", nvfp4((8, 64)), "weight_scale", weight_scale_2=2.0**-9, input_scale=0.5)


def stacks(block, scales, hidden=384, inner=128):
    files = Files()
    for name, shape in (("gate_up_proj", (2, hidden, 2 * inner)), ("down_proj", (2, inner, hidden))):
        files.add(f"{EXPERTS}.{name}", f"{EXPERTS}.{name}{scales}", fp8(shape, block))
    return files


def fbgemm():
    files = stacks((128, 1), "_scale", 64, 64).linear(UP, fp8((8, 64), (1, 64)), "weight_scale", input_scale_ub=[9.0])
    files.stored[f"{EXPERTS}.down_proj_scale"] = files.stored[f"{EXPERTS}.down_proj_scale"].mT
    return files, said({"quant_method": "fbgemm_fp8"}, model_type="llama4_text")


def nvfp4_table():
    files = with_nvfp4_experts(Files())
    for number in range(2):
        files.linear(f"{TABLE}.shard_{number}", nvfp4((3, 32)), "weight_scale")
    files.stored[f"{TABLE}.weight_scale_2"] = torch.tensor(2.0**-9)
    return files, {"model_type": "acme"}, {"quant_algo": "NVFP4"}


def inkling():
    files = Files().add(name := f"{EXPERTS}.w13_weight", f"{name}.scale", nvfp4((2, 8, 32)))
    files.stored |= {f"{name}.scale2": torch.full([2], 2.0**-9), f"{name}.input_amax": torch.ones(1)}
    files.stored[f"{name}.original_shape"] = torch.tensor([2, 8, 32])
    return files, {"model_type": "acme"}, {"quant_algo": "NVFP4"}


def compressed(**changes):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel"}
    groups = {"a": {"targets": ["Linear"], "weights": weights}}
    groups["b"] = {"targets": ["LlamaAttention"], "input_activations": weights | {"strategy": "tensor"}}
    return {"quant_method": "compressed_tensors", "format": "float-quantized", "config_groups": groups, **changes}


BLOCKS = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [64, 64]}
MX = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": MX | {"is_dynamic": False}}}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {EXPERTS: {"quant_algo": "NVFP4"}}}
QWEN3_VL = {"model_type": "qwen3_vl_moe", "text_config": {"hidden_size": 384, "moe_intermediate_size": 128}}
MIMO = {"model_type": "mimo_v2", "num_key_value_heads": 4}
LAYOUTS = {
    "MiniMax's fmt": lambda: (Files().linear(UP, fp8((130, 128))), said(FP8 | {"fmt": "float8_e4m3fn"})),
    "one number for a block, and no activations": lambda: (
        Files().linear(UP, fp8((100, 130), (64, 64))),
        said(FP8 | {"weight_block_size": 64, "activation_scheme": "none"}),
    ),
    "compressed-tensors' blocks under fp8's names": lambda: (
        Files().linear(UP, fp8((100, 130), (64, 64))),
        said(compressed(config_groups={"a": {"targets": ["Linear"], "weights": BLOCKS}})),
    ),
    "settings in text_config": lambda: (Files().linear(UP, fp8((130, 128))), {"text_config": said()}),
    "several conventions": lambda: (mixed_fp8(), said()),
    "MXFP8 under fp8's names": lambda: (
        Files().linear(UP, fp8((8, 64), (1, 32), True)),
        said({"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    ),
    "Mistral's own files": lambda: (Files().linear(UP, fp8((8, 64)), "qscale_weight", qscale_act=0.5), None),
    "Qwen3-VL's stacks": lambda: (stacks((128, 128), "_scale_inv"), said(**QWEN3_VL)),
    "a scale for each expert": lambda: (
        stacks((999, 999), "_scale_inv"),
        said(FP8 | {"weight_block_size": None}, **QWEN3_VL),
    ),
    "fbgemm": fbgemm,
    "MiMo's shards": lambda: (Files().linear(QKV, in_shards(4, 320)).linear(UP, fp8((256, 128))), said(**MIMO)),
    "MiMo's keys": lambda: (Files().linear(f"{LAYER}.self_attn.k_proj", in_shards(4, 192)), said(**MIMO)),
    "NVFP4 under an FP8 config": lambda: (with_nvfp4_experts(mixed_fp8()), said(FP8 | {"moe_quant_algo": "NVFP4"})),
    "ModelOpt over an FP8 model": lambda: (with_nvfp4_experts(mixed_fp8()), said(), MIXED),
    "ModelOpt with an FP8 table and MTP": lambda: (
        with_nvfp4_experts(Files().table(TABLE, (4, 4), 48).linear("mtp.0.up_proj", fp8((192, 256)))),
        {"model_type": "acme"},
        {"quant_algo": "NVFP4", "exclude_modules": ["*.ple.*", "mtp*"]},
    ),
    "ModelOpt's older name for blocks": lambda: (
        Files().linear(UP, fp8((130, 128)), "weight_scale"),
        {"model_type": "acme"},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {UP: {"quant_algo": "FP8_BLOCK_SCALES"}}},
    ),
    "ModelOpt's two configs in other words": lambda: (
        with_nvfp4_experts(Files().linear(UP, fp8((130, 128)), "weight_scale")),
        said({"quant_method": "modelopt", **MIXED, "quantized_layers": {UP: {"quant_algo": "FP8_PB_WO"}}}),
        MIXED | {"quantized_layers": {UP: {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}}},
    ),
    "ModelOpt over an INT4 model": lambda: (
        with_nvfp4_experts(Files()),
        {"text_config": said({"quant_method": "compressed-tensors"})},
        {"quant_algo": "NVFP4"},
    ),
    "settings in llm_config": lambda: (Files().linear(UP, fp8((130, 128))), {"llm_config": said()}),
    "an NVFP4 table": nvfp4_table,
    "Inkling's names": inkling,
    "compressed-tensors with an FP8 MTP": lambda: (
        Files().linear(UP, fp8((8, 64), (1, 64)), "weight_scale").linear("mtp.0.w1", fp8((256, 256)), "weight_scale"),
        said(compressed(ignore=["re:mtp.*"])),
    ),
    "Quark with the family's own names for experts": lambda: (
        Files().linear(f"{EXPERTS}.0.w2", mxfp4((8, 64)), "weight_scale"),
        said(QUARK, model_type="minimax_m2"),
    ),
    "Quark with FP8 attention": lambda: (
        Files().linear(UP, mxfp4((8, 64)), "weight_scale").linear(QKV, fp8((256, 256), is_exponent=True), "scale"),
        said(QUARK),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_values_in_every_command(tmp_path, layout):
    files, *documents = LAYOUTS[layout]()
    source = files.write(tmp_path / "source", *documents)
    assert_expands(source, files.values, tmp_path / "floats")
    assert not compare_checkpoints(tmp_path / "floats", source).below(130)
    listed = inspect_checkpoint(source)
    assert listed["dialect"]
    parts = [part for row in listed["tensors"] for part in row["parts"]]
    assert len(parts) == len(set(parts))
    assert set(parts) <= files.stored.keys()
    pickle.dumps(dict(nf.load(source).entries))

    for dialect in ("narrowfloat", "compressed-tensors", "fp8", "modelopt"):
        try:
            convert_checkpoint(source, dialect, tmp_path / dialect, loaders="narrowfloat")
        except nf.CheckpointError:
            assert dialect != "narrowfloat"
            continue
        convert_checkpoint(tmp_path / dialect, "float32", again := tmp_path / f"floats of {dialect}")
        assert not compare_checkpoints(tmp_path / "floats", again).below(120)


@pytest.mark.parametrize(
    ("files", "config", "message"),
    [
        (lambda: Files().linear(QKV, in_shards(4, 192)), said(num_key_value_heads=4), "suit both"),
        (lambda: Files().linear(QKV, in_shards(4, 240)), said(**MIMO), "suit both"),
        (lambda: Files().linear(QKV, in_shards(4, 320)), said(), "does not describe"),
        (lambda: Files().linear(UP, fp8((64, 64), (64, 1))), said({"quant_method": "fbgemm_fp8"}), "would be a guess"),
        (lambda: Files().linear(UP, fp8((256, 256), (64, 64))), said(QUARK), "up_proj.* would be a guess"),
        (lambda: mixed_fp8().linear(f"{TABLE}.shard_0", fp8((5, 48)), "weight_scale"), said(), "has both"),
    ],
)
def test_two_readings_are_refused(tmp_path, files, config, message):
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(files().write(tmp_path, config))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_the_shapes_give_the_order_of_modelopts_stacks(tmp_path, algorithm, is_transposed):
    files = Files()
    for name, shape in ((f"{EXPERTS}.gate_up_proj", (2, 64, 64)), (f"{EXPERTS}.down_proj", (2, 64, 32))):
        *stored, values = fp8(shape) if algorithm == "FP8" else nvfp4(shape)
        files.add(name, f"{name}_weight_scale", (*(each.mT if is_transposed else each for each in stored), values))
        files.stored |= {f"{name}_weight_scale_2": torch.tensor(2.0**-9)} if algorithm == "NVFP4" else {}
    source = files.write(tmp_path / "source", {"model_type": "acme"}, {"quant_algo": algorithm})
    assert_expands(source, files.values, tmp_path / "floats")


def test_the_stacks_of_an_unknown_family_keep_their_order_as_floats(tmp_path):
    files = stacks((128, 128), "_scale_inv")
    assert_expands(files.write(tmp_path / "source", said()), files.values, tmp_path / "floats")


def test_a_lone_q_scale_may_be_learned_and_is_never_dropped(tmp_path):
    files = Files({f"{LAYER}.self_attn.q_scale": torch.ones(())}).linear(UP, mxfp4((8, 64)), "weight_scale")
    assert_expands(files.write(tmp_path / "source", said(QUARK)), files.values, tmp_path / "floats")


ATTENTION_SCALES = [
    {"k_scale": "k", "v_scale": "v", "q_scale": "q"},
    {"k_proj.k_scale": "k", "v_proj.v_scale": "v", "q_proj.q_scale": "q"},
    {"qkv_proj.k_scale": "k", "qkv_proj.v_scale": "v"},
    {"k_proj.output_scale": "k", "v_proj.output_scale": "v", "q_proj.output_scale": "q", "prob_output_scale": "prob"},
    {"k_cache.scale": "k", "v_cache.scale": "v", "q.scale": "q"},
    {"k_fake_quantizer.qscale_act": "k", "v_fake_quantizer.qscale_act": "v", "q_fake_quantizer.qscale_act": "q"},
    {"kv_scale": "k v"},
]


@pytest.mark.parametrize("config", [FP8, compressed(), QUARK, {"quant_method": "modelopt", "quant_algo": "FP8"}])
@pytest.mark.parametrize("names", ATTENTION_SCALES, ids=lambda names: next(iter(names)))
def test_scales_of_attention_survive_a_conversion_and_are_no_weights(tmp_path, config, names):
    files, expected = Files().linear(UP, fp8((8, 64)), "weight_scale"), {}
    for value, (name, kinds) in enumerate(names.items(), 2):
        files.stored[f"{LAYER}.self_attn.{name}"] = torch.tensor(float(value))
        expected |= {f"{LAYER}.self_attn.{kind}_scale": value for kind in kinds.split()}
    source = files.write(tmp_path / "source", said(config))
    assert_expands(source, files.values, tmp_path / "floats")
    convert_checkpoint(source, "narrowfloat", tmp_path / "ours")
    for checkpoint in map(nf.load, (source, tmp_path / "ours")):
        assert {name: checkpoint[name].item() for name in checkpoint if "attn" in name} == expected
    assert_expands(tmp_path / "ours", files.values, tmp_path / "again")


def saved(folder, *arguments, **changes):
    model = tiny_models.save(folder, *arguments, dtype=torch.float32, **changes)
    return type(model), Files(load_file(folder / "model.safetensors")), json.loads((folder / "config.json").read_text())


def assert_runs(tmp_path, model_class, files, config, changes):
    """Compares `from_pretrained` with transformers on the expected values, and returns the packed model."""
    expected = tiny_models.load(model_class, Files(files.values).write(tmp_path / "expected", config))
    source = files.write(tmp_path / "source", config | changes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*shard_0.* dequantized")
        model = nft.from_pretrained(source)
    convert_checkpoint(source, "float32", tmp_path / "floats")
    for found in (model, tiny_models.load(model_class, tmp_path / "floats")):
        torch.testing.assert_close(tiny_models.run(found), tiny_models.run(expected), rtol=1e-4, atol=1e-5)
    return model


def test_gpt_oss_runs_from_mlx(tmp_path):
    model_class, files, config = saved(tmp_path / "model", "gpt_oss")
    settings = {"mode": "mxfp4", "bits": 4, "group_size": 32}
    for name, value in list(files.values.items()):
        if ".experts." in name:
            experts, _, last = name.rpartition(".")
            halves = {"gate": slice(0, None, 2), "up": slice(1, None, 2)} if "gate" in last else {"down": slice(None)}
            if last.endswith("bias"):
                files.values[name] = torch.randn(value.shape) / 9
                stored = {"bias": files.values[name]}
            else:
                packed, scales, values = mxfp4(value.mT.shape)
                stored, files.values[name] = {"weight": packed.view(torch.uint32), "scales": scales}, values.mT
            del files.stored[name]
            for half, rows in halves.items():
                files.stored |= {f"{experts}.{half}_proj.{key}": each[:, rows] for key, each in stored.items()}
        elif value.ndim == 2:
            module, (stored, files.values[name]) = name.removesuffix(".weight"), affine(value.shape)
            files.stored |= {f"{module}.{key}": each for key, each in stored.items()}
            settings[module] = {"bits": 8, "group_size": 32}
    model = assert_runs(tmp_path, model_class, files, config, {"quantization": settings})
    assert model.model.layers[0].mlp.experts.gate_up_proj.weight.scheme == nf.mxfp4
    assert not compare_checkpoints(tmp_path / "expected", tmp_path / "source").below(130)
    for dialect in ("gpt-oss", "mlx"):
        convert_checkpoint(tmp_path / "source", dialect, tmp_path / dialect)
        assert not compare_checkpoints(tmp_path / "expected", tmp_path / dialect).below(130)


@pytest.mark.parametrize(
    ("own", "message"), [({"bits": 4, "group_size": 64}, "8 bits"), ({"bits": 8, "group_size": 64}, "groups of 64")]
)
def test_other_affine_modules_are_refused(tmp_path, own, message):
    packed, scales, _ = mxfp4((2, 32))
    stored = {f"b.{key}": each for key, each in affine((2, 64))[0].items()}
    files = Files(stored | {"a.weight": packed.view(torch.uint32), "a.scales": scales})
    with pytest.raises(nf.CheckpointError, match=f"'b' .*{message}"):
        nf.load(files.write(tmp_path, {"quantization": {"mode": "mxfp4", "bits": 4, "group_size": 32, "b": own}}))


@pytest.mark.parametrize("inner", [128, 256, 192])
def test_qwen3_vl_runs_from_transposed_stacks(tmp_path, inner):
    """With 128 or 256, one of the two stacks is square."""
    text = {"vocab_size": 64, "hidden_size": 256, "moe_intermediate_size": inner, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 256}
    model_class, files, config = saved(
        tmp_path / "model",
        "qwen3_vl_moe",
        auto_class="AutoModelForImageTextToText",
        text_config=text,
        vision_config=vision | {"deepstack_visual_indexes": []},
    )
    for name in [name for name in files.values if ".experts." in name]:
        files.add(name, f"{name}_scale_inv", fp8((2, 256, 2 * inner) if "gate_up" in name else (2, inner, 256)))
        files.values[name] = files.values[name].mT
    assert_runs(tmp_path, model_class, files, config, {"quantization_config": FP8})


def test_llama_4_runs_from_fbgemm(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "intermediate_size_mlp": 64, "head_dim": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    model_class, files, config = saved(tmp_path / "model", "llama4_text", **sizes)
    for name, value in list(files.values.items()):
        if ".experts." in name:
            codes, scales, values = fp8(value.shape, (64, 1))
            files.add(name, f"{name}_scale", (codes, scales if "gate_up" in name else scales.mT, values))
        elif name.endswith("_proj.weight"):
            files.add(name, f"{name}_scale", fp8(value.shape, (1, 64)))
    files.stored |= {f"{LAYER}.self_attn.{kind}_scale": torch.tensor(2.0) for kind in "qkv"}
    assert_runs(tmp_path, model_class, files, config, {"quantization_config": {"quant_method": "fbgemm_fp8"}})


@pytest.mark.skipif("qwen4_exp_text" not in CONFIG_MAPPING, reason="needs a newer transformers")
def test_a_table_in_shards_runs(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32}
    sizes |= {"num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes |= {"shared_expert_intermediate_size": 32, "layer_types": ["linear_attention"] * 2, "hc_lowrank": 16}
    sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "ple_layer_ids": [1], "ple_embed_dim": 64}
    sizes |= {"heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 2, "eos_token_id": 1}
    model_class, files, config = saved(tmp_path / "model", "qwen4_exp_text", use_cache=False, **sizes)
    shards = sorted(name for name in files.values if ".shard_" in name)
    heights, widths = zip(*(files.values[name].shape for name in shards), strict=True)
    files.table(shards[0].partition(".shard_")[0], heights, widths[0])
    for name in [name for name in files.values if ".experts." in name]:
        files.add(name, f"{name}_scale_inv", fp8(files.values[name].shape))
    assert_runs(tmp_path, model_class, files, config, {"quantization_config": FP8})
