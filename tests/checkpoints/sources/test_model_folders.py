"""Every file of a model's folder is read, carried over, or left out and named."""

import json
import resource
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import save_file
from small_checkpoints import CONFIG, Q, weights, write
from typer.testing import CliRunner

import narrowfloat as nf
from narrowfloat.checkpoints import compare_checkpoints, convert_checkpoint, quantize_checkpoint
from narrowfloat.checkpoints.sources import filenames, manifest
from narrowfloat.checkpoints.sources.opening import open_source
from narrowfloat.cli import app

INDEX = "model.safetensors.index.json"
OTHER = {"other": np.ones(2, np.float32)}
POINTER = "version https://git-lfs.github.com/spec/v1\n"


def add(folder, *names, text="{}"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def assert_is_the_model(source):
    assert source.tensors[Q].data.tobytes() == weights()[Q].tobytes() and source.tensors.keys() == weights().keys()
    assert source.config["model_type"] == CONFIG["model_type"]


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model")


CARRIED = [
    *("tokenizer.json", "README.md", "LICENSE", ".gitattributes", "modules.json", "1_Pooling/config.json"),
    *("2_Dense/config.json", "2_Dense/model.safetensors", "3_Dense/pytorch_model.bin", "4_Vocoder/model.onnx"),
    *("mtp.safetensors", "model-mtp.safetensors", "colbert_linear.pt", "training_args.bin", "trainer_state.json"),
    *("modeling_x.py", "additional_chat_templates/tools.jinja", "speech-lora/adapter_config.json"),
    *("speech-lora/adapter_model.safetensors", "assets/a/b.png", "params.json"),
]
LEFT_OUT = [
    *("pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json", "TF_MODEL.H5"),
    *("flax_model.msgpack", "rust_model.ot", "onnx/model.onnx", "onnx/config.json", "openvino/openvino_model.xml"),
    *("coreml/x.mlpackage/Manifest.json", "64.tflite", "model.onnx", "model.onnx_data"),
    *("original/consolidated.00.pth", "original/params.json", "x-Q4_K_M.gguf", "q8/x.gguf"),
    *("consolidated.safetensors", "consolidated-00001-of-00002.safetensors", "consolidated.safetensors.index.json"),
    *("consolidated.00.pth", "model.fp16.safetensors", "model-00001-of-00002.fp16.safetensors"),
    *("model.safetensors.index.fp16.json", "model-00001-of-00009.safetensors", "checkpoint-500/model.safetensors"),
    *("checkpoint-500/config.json", "optimizer.pt", "rng_state_0.pth", "2_Dense/pytorch_model.bin"),
    *("2_Dense/model.fp16.safetensors", "3_Dense/tf_model.h5"),
]
NO_PART = [".git/HEAD", ".cache/huggingface/x.lock", ".x.0.partial/new", "._model.safetensors", "a/__pycache__/x.pyc"]


@pytest.mark.parametrize("n_shards", [1, 2])
def test_each_file_is_read_copied_or_left_out(tmp_path, n_shards):
    folder = write(tmp_path / "model", n_shards=n_shards)
    add(folder, *CARRIED, *LEFT_OUT, *NO_PART)
    source = open_source(folder)
    assert_is_the_model(source)
    assert source.extra_files == {name: folder / name for name in CARRIED}
    assert set(source.left_out) == set(LEFT_OUT)


def test_a_nested_quantized_copy_is_left_out_and_a_nested_component_is_not(folder):
    write(folder / "fp8", config=CONFIG | {"quantization_config": {"quant_method": "fp8"}})
    write(folder / "draft", config=CONFIG | {"num_hidden_layers": 1})
    write(folder / "second_encoder")
    source = open_source(folder)
    assert {name.partition("/")[0] for name in source.left_out} == {"fp8"}
    assert {"draft/model.safetensors", "second_encoder/model.safetensors"} <= set(source.extra_files)


def test_a_copy_under_a_name_of_its_own_is_known_by_its_tensors(folder):
    shutil.copy(folder / "model.safetensors", folder / "backup.safetensors")
    save_file(OTHER, folder / "head.safetensors")
    source = open_source(folder)
    assert set(source.left_out) == {"backup.safetensors"} and "head.safetensors" in source.extra_files


def test_links_are_followed_but_not_in_cycles(folder, tmp_path):
    add(tmp_path, "pooling/config.json")
    for name, target in {"1_Pooling": tmp_path / "pooling", "up": tmp_path, "self": folder, "gone": "nothing"}.items():
        (folder / name).symlink_to(target)
    source = open_source(folder)
    assert set(source.extra_files) == {"tokenizer.json", "1_Pooling/config.json"}
    assert set(source.left_out) == {"up", "self", "gone"}


def test_only_an_lfs_pointer_that_loaders_need_is_refused(folder):
    add(folder, "banner.png", "assets/tokenizer.json", "pytorch_model.bin", text=POINTER)
    assert "banner.png" in open_source(folder).extra_files
    add(folder, "tokenizer.model", text=POINTER)
    with pytest.raises(nf.CheckpointError, match="git lfs pull"):
        open_source(folder)


@pytest.mark.parametrize(
    "name",
    ["MODEL.SAFETENSORS", "model.fp16.safetensors", "consolidated.safetensors", "diffusion_pytorch_model.safetensors"],
)
def test_usual_names_open_with_their_folder(folder, name):
    (folder / "model.safetensors").rename(folder / name)
    save_file(OTHER, folder / "head.safetensors")
    for path in (folder, folder / name):
        source = open_source(path)
        assert_is_the_model(source)
        assert set(source.extra_files) == {"tokenizer.json", "head.safetensors"}
        assert source.weights_stem == ("diffusion_pytorch_model" if "diffusion" in name else "model")
    assert open_source(folder / "head.safetensors").config is None


def test_the_usual_weights_win_over_a_variant_unless_that_is_named(folder):
    usual, variant = "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors"
    (folder / "model.safetensors").rename(folder / usual)
    save_file(OTHER, folder / variant)
    assert_is_the_model(open_source(folder))
    source = open_source(folder / variant)
    assert (set(source.tensors), set(source.left_out), source.config) == ({"other"}, {usual}, CONFIG)


@pytest.mark.parametrize("shard", ["model.fp16-0000{}-of-00002.safetensors", "model-0000{}-of-00002.fp16.safetensors"])
def test_a_sharded_variant_opens_with_its_index_or_without(tmp_path, shard):
    folder = write(tmp_path / "model", n_shards=2)
    index = (folder / INDEX).rename(folder / "model.safetensors.index.fp16.json")
    for number in (1, 2):
        old = f"model-0000{number}-of-00002.safetensors"
        (folder / old).rename(folder / shard.format(number))
        index.write_text(index.read_text().replace(old, shard.format(number)))
    assert_is_the_model(open_source(folder))
    index.unlink()
    assert_is_the_model(open_source(folder))


def test_a_folder_in_capitals(tmp_path):
    folder = write(tmp_path / "model", n_shards=2)
    for path in list(folder.iterdir()):
        path.rename(path.with_name(path.name.upper()))
    source = open_source(folder)
    assert_is_the_model(source)
    assert (source.extra_files, source.left_out) == ({"tokenizer.json": folder / "TOKENIZER.JSON"}, {})


@pytest.mark.parametrize("name", ["tuned.safetensors", "weights/tuned.safetensors"])
def test_the_config_may_name_the_weights(folder, name):
    add(folder, name)
    (folder / "model.safetensors").replace(folder / name)
    save_file(OTHER, folder / "model.safetensors")
    add(folder, "config.json", text=json.dumps(CONFIG | {"transformers_weights": name}))
    assert_is_the_model(open_source(folder))
    assert set(open_source(folder).left_out) == {"model.safetensors"}
    assert manifest.model_files(folder) == [name]


@pytest.mark.parametrize("name", ["missing.safetensors", "../model/model.safetensors", "config.json", 3])
def test_the_config_may_not_name_anything_else(folder, name):
    add(folder, "config.json", text=json.dumps(CONFIG | {"transformers_weights": name}))
    with pytest.raises(nf.CheckpointError, match="transformers_weights"):
        open_source(folder)
    assert manifest.model_files(folder) == []


@pytest.mark.parametrize(("n_shards", "entry"), [(1, "model.safetensors"), (2, INDEX)])
def test_an_adapter_beside_a_model_is_refused_with_a_remedy_that_works(tmp_path, n_shards, entry):
    folder = write(tmp_path / "model", n_shards=n_shards)
    add(folder, "adapter_config.json", "adapter_model.safetensors")
    assert_is_the_model(nf.load(folder).source)
    assert open_source(folder).adapter == folder / "adapter_config.json"
    with pytest.raises(nf.CheckpointError, match=f"compare: .*pass {folder / entry},"):
        compare_checkpoints(folder / entry, folder)
    base = open_source(folder / entry)
    assert_is_the_model(base)
    assert (base.adapter, set(base.left_out)) == (None, {"adapter_config.json", "adapter_model.safetensors"})


def test_an_adapter_or_a_head_is_never_taken_for_the_model(tmp_path):
    add(tmp_path, "config.json", "adapter_config.json")
    save_file(OTHER, tmp_path / "adapter_model.safetensors")
    with pytest.raises(nf.CheckpointError, match="a PEFT adapter and no model"):
        nf.load(tmp_path)
    assert list(nf.load(tmp_path / "adapter_model.safetensors")) == ["other"]
    add(tmp_path, "pytorch_model.bin")
    for _ in range(2):
        with pytest.raises(nf.CheckpointError, match=r"pytorch_model\.bin.* a pickle"):
            nf.load(tmp_path)
        save_file(OTHER, tmp_path / "mtp.safetensors")


def test_a_pipeline_s_folder_points_to_its_parts(tmp_path):
    write(tmp_path / "unet")
    with pytest.raises(nf.CheckpointError, match=f"such as {tmp_path}/unet"):
        nf.load(tmp_path)


def test_model_files_are_only_those_that_loaders_read(tmp_path):
    strangers = ["model-best-of-3.safetensors", "model.fp16.safetensors", "consolidated.safetensors", "x.gguf"]
    assert manifest.model_files(tmp_path / "nothing") == []
    for number, name in enumerate([*strangers, "pytorch_model.bin", "adapter_model.safetensors", INDEX]):
        add(tmp_path / str(number), name)
        assert manifest.model_files(tmp_path / str(number)) == []
    folder = write(tmp_path / "model", n_shards=2)
    own = sorted(path.name for path in folder.glob("model*"))
    add(folder, *strangers, "model.gguf", "model-00001-of-00002.fp16.safetensors")
    assert manifest.model_files(folder) == own


def test_tokenizer_files_are_known_by_their_real_names():
    ours = ["tokenizer.json", "Vocab.txt", "spiece.model", "tokenizer.model.v3", "additional_chat_templates/a.jinja"]
    strangers = ["my_tokens.json", "vocab_notes.txt", "word2vec.model", "old/tokenizer.json", "tokenizer.json.bak"]
    assert list(filter(filenames.is_tokenizer_file, ours + strangers)) == ours


@contextmanager
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_model_may_have_more_shards_than_a_process_may_have_open_files(tmp_path):
    tensors = {
        f"model.layers.{i}.mlp.down_proj.weight": np.full((32, 32), 2.0 ** (i % 8), np.float32) for i in range(500)
    }
    folder = write(tmp_path / "model", tensors, {}, n_shards=500)
    with few_descriptors():
        loaded = dict(nf.load(folder))
        quantize_checkpoint(folder, "mxfp4", tmp_path / "packed", dialect="narrowfloat", max_shard_bytes=600)
        convert_checkpoint(tmp_path / "packed", "float32", tmp_path / "back", max_shard_bytes=4096)
        assert compare_checkpoints(folder, tmp_path / "back").sqnr == np.inf
    assert len(list((tmp_path / "back").glob("*.safetensors"))) == 500
    assert all(np.array_equal(loaded[name], array) for name, array in tensors.items())


def test_the_command_line_takes_paths_that_start_at_home(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for arguments in (["inspect", "~/model", "--from", "PLAIN"], ["compare", "~/model", "~/model", "--plot=~/a.SVG"]):
        assert CliRunner().invoke(app, arguments).exit_code == 0
    assert "<svg" in (tmp_path / "a.SVG").read_text()
