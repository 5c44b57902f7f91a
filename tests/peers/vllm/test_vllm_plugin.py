"""`--quantization narrowfloat` in real vLLM, compared with transformers' models on the same weights."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import tiny_models
import torch
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters
from vllm import EngineArgs, SamplingParams

import narrowfloat as nf
import narrowfloat.torch as nft
from narrowfloat.checkpoints import quantize_checkpoint

TOKENS = list(range(3, 150, 7))
OPTIONS = {"quantization": "narrowfloat", "dtype": "float32", "skip_tokenizer_init": True, "max_model_len": 64}
MIXED = {"*.k_proj": "mxfp6", "*.0.*.v_proj": None, "*.1.mlp.up_proj": "fp8_row", "*.1.self_attn.o_proj": None}
BOTH_ENDS = ["lm_head", "*embed_tokens"]


def checkpoint(folder, model_type, scheme, dialect, config=(), **options):
    """Writes a tiny model whose weights are large enough for every layer to matter, and of different ranges."""
    model = tiny_models.build(model_type, **dict(config))
    with torch.no_grad():
        for index, (name, parameter) in enumerate(model.named_parameters()):
            if parameter.ndim > 1 or "bias" in name:
                parameter.normal_(std=0.05 + 0.01 * (index % 5))
    model.save_pretrained(folder / "source")
    quantize_checkpoint(folder / "source", scheme, folder / "model", dialect=dialect, loaders="narrowfloat", **options)
    return folder / "model"


def assert_same_model(llm, folder):
    request = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": TOKENS}, request, use_tqdm=False)
    found = [each[token].logprob for each, token in zip(output.prompt_logprobs[1:], TOKENS[1:], strict=True)]
    with torch.no_grad():
        model = nft.from_pretrained(folder, dtype="float32", attn_implementation="eager")
        expected = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)[range(len(found)), TOKENS[1:]]
    torch.testing.assert_close(torch.tensor(found), expected, atol=2e-4, rtol=0)


def packed_elements(model):
    return sum(each.shape.numel() for each in model.modules() if isinstance(each, nft.PackedWeight))


CASES = {
    "compressed-tensors": ("llama", "nvfp4", "compressed-tensors", {}),
    "modelopt": ("qwen3", "fp8_tensor", "modelopt", {}),
    "quark": ("qwen2", "mxfp6", "quark", {}),
    "fp8": ("qwen3", "fp8_block", "fp8", {}),
    "mlx": ("llama", "mxfp4", "mlx", {}),
    "mixed": ("qwen2", "nvfp4", "narrowfloat", {"layers": MIXED}),
    "head": ("llama", "nvfp4", "narrowfloat", {"include": BOTH_ENDS}),
    "tied": ("qwen3", "fp8_block", "narrowfloat", {"include": BOTH_ENDS[1:], "config": {"tie_word_embeddings": True}}),
    "stored fused": ("phi3", "mxfp4", "compressed-tensors", {}),
    "conv1d": ("gpt2", "mxfp8", "narrowfloat", {"config": {"activation_function": "relu"}}),
    "experts": ("qwen3_moe", "nvfp4", "modelopt", {}),
    "numbered experts": ("mixtral", "mxfp6", "quark", {}),
    "shared and kept experts": ("qwen2_moe", "fp8_block", "narrowfloat", {"exclude": ["*.0.mlp.experts*"]}),
    "transformers' experts": ("olmoe", "mxfp4", "narrowfloat", {"config": {"intermediate_size": 128}}),
    "gpt-oss": ("gpt_oss", "mxfp4", "gpt-oss", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_is_served_packed(case, engine, tmp_path):
    *arguments, options = CASES[case]
    folder = checkpoint(tmp_path, *arguments, **options)
    with engine(folder, **OPTIONS) as llm:
        assert_same_model(llm, folder)
        (found,) = llm.apply_model(packed_elements)
    assert found >= sum(entry.size for entry in nf.load(folder).entries.values() if entry.scheme) > 0


def test_two_ranks_split_linear_layers_experts_and_the_vocabulary(engine, tmp_path):
    layers = {"*.k_proj": "fp8_block", "*.1.self_attn.o_proj": "fp8_row"}  # half of k_proj is a quarter of a block
    folder = checkpoint(tmp_path, "qwen3_moe", "nvfp4", "narrowfloat", include=BOTH_ENDS, layers=layers)
    with engine(folder, **OPTIONS, tensor_parallel_size=2) as llm:
        assert_same_model(llm, folder)


def test_vllm_compiles_the_layers(engine, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    folder = checkpoint(tmp_path, "qwen3_moe", "nvfp4", "narrowfloat", {"num_hidden_layers": 1}, include=BOTH_ENDS)
    compiling = {"enforce_eager": False, "compilation_config": {"custom_ops": ["none"], "mode": 3}}
    before = counters["stats"]["unique_graphs"]
    with engine(folder, **OPTIONS, **compiling) as llm:
        assert_same_model(llm, folder)
    assert counters["stats"]["unique_graphs"] > before


def test_a_folder_that_changes_its_scheme_is_compiled_again(engine, tmp_path):
    keys = []
    for scheme in ("mxfp4", "mxfp6"):
        with engine(checkpoint(tmp_path, "qwen3", scheme, "narrowfloat"), **OPTIONS) as llm:
            keys.append(llm.llm_engine.vllm_config.compile_factors())
        shutil.rmtree(tmp_path / "model")
    assert keys[0]["additional"] != keys[1]["additional"]


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("k_proj.weight_global_scale", "k_proj.weight_global_scale"),
        ("k_proj.weight_scale", "k_proj.weight_scale"),
        ("k_proj.", "qkv_proj.weight.k"),
        ("o_proj.", "lacks rows 0 to 128 of model.layers.0.self_attn.o_proj"),
        ("q_norm.", "q_norm.weight"),
    ],
)
def test_a_missing_tensor_is_an_error(missing, message, engine, tmp_path):
    folder = checkpoint(tmp_path, "qwen3", "nvfp4", "compressed-tensors")
    tensors = load_file(file := folder / "model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if f"0.self_attn.{missing}" not in name}, file)
    with pytest.raises(ValueError, match=message), engine(folder, **OPTIONS):
        pass


@pytest.mark.parametrize(
    ("options", "flag"), [({"enable_lora": True}, "--enable-lora"), ({"load_format": "dummy"}, "--load-format")]
)
def test_other_features_are_refused(options, flag, engine, tmp_path):
    folder = checkpoint(tmp_path, "qwen3", "mxfp4", "narrowfloat")
    with pytest.raises(nf.UnavailableError, match=flag), engine(folder, **OPTIONS, **options):
        pass


def test_an_fp8_cache_gets_the_checkpoints_scales(engine, tmp_path, monkeypatch):
    backend = "vllm.v1.attention.backends.cpu_attn"  # only the loading runs, so any CPU will do
    monkeypatch.setattr(f"{backend}.CPUAttentionBackend.supports_kv_cache_dtype", lambda *_: True)
    monkeypatch.setattr(f"{backend}._get_attn_isa", lambda *_, **__: "vec")
    folder = checkpoint(tmp_path, "qwen3", "mxfp4", "compressed-tensors", {"num_hidden_layers": 1})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    (folder / "config.json").write_text(json.dumps(config))
    file = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    scales = {
        f"model.layers.0.self_attn.{kind}_scale": torch.tensor([value]) for kind, value in (("k", 0.5), ("v", 3.0))
    }
    save_file(tensors | scales, file)
    with engine(folder, **OPTIONS | {"dtype": "bfloat16"}, kv_cache_dtype="fp8") as llm:
        (attention,) = llm.apply_model(lambda model: model.model.layers[0].self_attn.attn)
    assert (attention._k_scale_float, attention._v_scale_float) == (0.5, 3.0)


def test_a_gguf_is_served_with_its_original_config(engine, smollm2, tmp_path):
    quantize_checkpoint(smollm2, "mxfp4", tmp_path / "model", dialect="gguf")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with engine(tmp_path / "model", quantization="narrowfloat", hf_config_path=str(smollm2)) as llm:
        (output,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)
    assert "Paris" in output.outputs[0].text


def test_another_release_is_refused_only_if_the_plug_in_is_asked_for(tmp_path, monkeypatch):
    folder = str(checkpoint(tmp_path, "qwen3", "mxfp4", "compressed-tensors"))
    monkeypatch.setattr("vllm.__version__", "0.37.0")
    assert EngineArgs(folder).create_model_config().quantization == "compressed-tensors"
    with pytest.raises(nf.UnavailableError, match=r"needs vLLM 0\.36, not 0\.37\.0"):
        EngineArgs(folder, quantization="narrowfloat").create_model_config()


def test_the_server_answers(smollm2, engine_options, tmp_path):
    quantize_checkpoint(smollm2, "nvfp4", folder := tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--quantization", "narrowfloat"]
    for key, value in (engine_options | {"host": "127.0.0.1", "port": port}).items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        command += [f"--{key.replace('_', '-')}", *([] if value is True else [text])]
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(question | {"max_tokens": 12}).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    server, deadline = subprocess.Popen(command, start_new_session=True), time.monotonic() + 600
    try:
        while True:
            assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
            try:
                answer = json.load(direct.open(request, timeout=300))
                break
            except urllib.error.URLError as error:
                assert isinstance(error.reason, ConnectionRefusedError), error
                time.sleep(0.5)
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()
    assert "Paris" in answer["choices"][0]["message"]["content"]
