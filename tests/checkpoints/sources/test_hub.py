"""Models on the hub, which is a server on loopback here."""

import errno
import itertools
import json
import os
import threading
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from loopback_hub import GATED, Hub
from safetensors.numpy import save_file
from small_checkpoints import CONFIG, write
from typer.testing import CliRunner

import narrowfloat as nf
from narrowfloat.checkpoints import compare_checkpoints, inspect_checkpoint, quantize_checkpoint
from narrowfloat.checkpoints.sources.hub import one_commit
from narrowfloat.cli import app

CARRIED = {"tokenizer.json", "README.md", "1_Pooling/config.json", "notes [draft].txt"}
LEFT_OUT = {"pytorch_model.bin", "onnx/model.onnx", "original/consolidated.00.pth"}


def model(folder, value=1.0, n_shards=2):
    tensors = {name: np.full((64, 64), value, np.float32) for name in ("x", "y")}
    write(folder, tensors, CONFIG | {"vocab_size": 50}, n_shards)
    for name in CARRIED | LEFT_OUT:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name, "value": value}))
    return folder


def value_of(source):
    return float(nf.load(source)["x"][0, 0])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setattr("narrowfloat.checkpoints.sources.hub._PAUSES", (0,) * 5)
        monkeypatch.chdir(tmp_path)
        server.first = server.push("owner/name", model(tmp_path / "first"))
        yield server
        server.shutdown()


@pytest.fixture(params=["offline mode", "no server"])
def disconnect(request, hub, monkeypatch):
    if request.param == "offline mode":
        return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return lambda: (hub.shutdown(), hub.server_close())


NAMES = {
    1: ["owner/name", "owner/name/", "hf://owner/name", "hf://models/owner/name", "huggingface.co/owner/name"],
    2: ["owner/name@v2", "owner/name@refs/pr/3", "https://huggingface.co/owner/name/tree/v2", "hf://owner/name@v2"],
    3: ["owner/name@v2/sub", "owner/name@v2/sub/", "https://huggingface.co/owner/name/tree/v2/sub", "models/name"],
    4: [
        "owner/name@v2/model[v2].safetensors",
        "https://huggingface.co/owner/name/blob/v2/model%5Bv2%5D.safetensors",
        "https://huggingface.co/owner/name/resolve/v2/model[v2].safetensors?download=true",
    ],
    5: ["old", "old/", "old@main", "hf://old", "https://huggingface.co/old", "https://huggingface.co/old/tree/main"],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for value, names in NAMES.items() for name in names])
def test_names_open_as_people_type_them(hub, tmp_path, name, value):
    second = model(tmp_path / "second", 2)
    hub.push("models/name", model(second / "sub", 3))
    save_file({"x": np.full((1, 1), 4, np.float32)}, second / "model[v2].safetensors")
    for branch in ("v2", "refs/pr/3"):
        hub.push("owner/name", second, branch)
    hub.push("old", model(tmp_path / "old-model", 5))
    assert inspect_checkpoint(name)["tensors"][0]["name"] == "x"
    assert value_of(name) == value


@pytest.mark.parametrize("name", ["./nothing", "first/nothing/x", "nothing.safetensors", "out/x.GGUF", "~/a b", "a b"])
def test_a_mistyped_path_is_said_not_to_exist(hub, name):
    with pytest.raises(nf.CheckpointError, match="does not exist"):
        nf.load(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nothing", "nothing does not exist, here or on the hub"),
        ("owner/name@v9", "has no revision 'v9'"),
        ("owner/name/onnx/model.onx", "did you mean 'onnx/model.onnx'"),
        ("owner/name/model-00001-of-00002.safetensors", "one shard of several"),
        ("hf://datasets/owner/name", "is a dataset"),
    ],
)
def test_what_the_hub_lacks_is_named(hub, name, message):
    with pytest.raises(nf.CheckpointError, match=message):
        nf.load(name)


def test_other_copies_are_named_and_never_downloaded(hub):
    source = nf.load("owner/name").source
    assert (set(source.extra_files), set(source.left_out)) == (CARRIED, LEFT_OUT)
    assert all(json.loads(path.read_text())["name"] == name for name, path in source.extra_files.items())
    assert LEFT_OUT.isdisjoint(hub.sent)


def test_one_gguf_of_several_is_downloaded_alone(hub, tmp_path):
    write(tmp_path / "plain", config={})
    quantize_checkpoint(tmp_path / "plain", "mxfp4", tmp_path / "ggufs", dialect="gguf")
    (tmp_path / "ggufs/model.gguf").rename(tmp_path / "ggufs/a.gguf")
    (tmp_path / "ggufs/b.gguf").write_text("another")
    hub.push("owner/ggufs", tmp_path / "ggufs")
    with pytest.raises(nf.CheckpointError, match=r"as in owner/ggufs/a\.gguf"):
        nf.load("owner/ggufs")
    assert inspect_checkpoint("owner/ggufs/a.gguf")["dialect"] == "gguf"
    assert compare_checkpoints("owner/ggufs/a.gguf", tmp_path / "ggufs/a.gguf").sqnr == np.inf
    assert "b.gguf" not in hub.sent


def test_inspect_downloads_only_headers(hub):
    assert inspect_checkpoint("owner/name")["totals"]["values"] == 2 * 64 * 64
    assert sum(hub.sent.values()) < 1000


def test_the_remedy_for_an_adapter_works(hub, tmp_path):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / "first" / name).write_text("{}")
    hub.push("owner/name", tmp_path / "first")
    base = "owner/name/model.safetensors.index.json"
    with pytest.raises(nf.CheckpointError, match=f"compare: .*pass {base},"):
        compare_checkpoints("owner/name", base)
    assert compare_checkpoints(base, base).sqnr == np.inf
    assert set(nf.load(base).source.extra_files) == CARRIED


def move_main_after_each_answer(hub, tmp_path):
    commits = itertools.cycle([hub.first, hub.push("owner/name", model(tmp_path / "second", 2))])
    hub.fault = lambda kind, file: hub.branches["owner/name"].update(main=next(commits)) if kind == "info" else None


def test_one_commit_serves_a_job_while_main_moves(hub, tmp_path):
    move_main_after_each_answer(hub, tmp_path)
    with one_commit():
        assert [value_of("owner/name"), value_of("hf://owner/name@main")] == [1, 1]
    assert value_of("owner/name") == 2
    assert "2 tensors are identical" in CliRunner().invoke(app, ["compare", "owner/name", "owner/name"]).output


def test_a_push_during_the_download_changes_nothing(hub, tmp_path):
    second = model(tmp_path / "second", 2)
    hub.fault = lambda kind, file: kind == "file" and hub.push("owner/name", second) and None
    loaded = nf.load("owner/name")
    assert loaded["x"][0, 0] == loaded["y"][0, 0] == 1
    assert json.loads(loaded.source.extra_files["tokenizer.json"].read_text())["value"] == 1


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, status):
    counts = {}

    def fault(*request):
        counts[request] = counts.get(request, 0) + 1
        return status if counts[request] in (1, 2, 4) else None  # the fourth is a download, after a HEAD that passed

    hub.fault = fault
    assert inspect_checkpoint("owner/name")["totals"]["tensors"] == 2
    assert set(nf.load("owner/name").source.extra_files) == CARRIED


def test_a_listing_that_keeps_failing_leaves_no_file_out(hub):
    hub.fault = lambda kind, file: 503 if kind == "tree" else None
    assert set(nf.load("owner/name").source.extra_files) == CARRIED


def test_an_interrupted_download_is_never_taken_for_the_model(hub, disconnect):
    hub.fault = lambda kind, file: 503 if file == "tokenizer.json" else None
    with pytest.raises(nf.CheckpointError, match=r"503.*try again later"):
        nf.load("owner/name")
    disconnect()
    for name in ("owner/name", f"owner/name@{hub.first}"):
        with pytest.raises(nf.CheckpointError, match="could not be fetched"):
            nf.load(name)


def test_what_we_fetched_opens_offline_whatever_failed_since(hub, tmp_path, disconnect):
    nf.load("owner/name")
    hub.push("owner/name", model(tmp_path / "second", 2))
    inspect_checkpoint("owner/name")
    hub.fault = lambda kind, file: 503 if file == "tokenizer.json" else None
    with pytest.raises(nf.CheckpointError, match="503"):
        nf.load("owner/name")
    hub.fault = lambda kind, file: 503
    assert value_of("owner/name") == 1
    disconnect()
    source = nf.load("owner/name").source
    assert (set(source.extra_files), set(source.left_out), value_of("owner/name")) == (CARRIED, LEFT_OUT, 1)
    assert inspect_checkpoint("owner/name")["totals"]["tensors"] == 2


def cache_as_transformers_does(is_listed, *more):
    """It fetches only what it reads: shards with `snapshot_download`, which also caches the listing."""
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for name in ("config.json", "model.safetensors.index.json", *shards, *more):
        huggingface_hub.hf_hub_download("owner/name", name)
    if is_listed:
        huggingface_hub.snapshot_download("owner/name", allow_patterns=shards)


@pytest.mark.parametrize("is_listed", [False, True])
def test_what_transformers_cached_opens_offline(hub, disconnect, is_listed):
    cache_as_transformers_does(is_listed, "tokenizer.json")
    disconnect()
    source = nf.load("owner/name").source
    assert set(source.extra_files) == {"tokenizer.json"} and value_of("owner/name") == 1
    assert any("could not be reached" in reason for reason in source.left_out.values())


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_cache_without_the_tokenizer_is_no_model(hub, disconnect, is_listed):
    cache_as_transformers_does(is_listed)
    hub.fault = lambda kind, file: 503
    with pytest.raises(nf.CheckpointError, match=r"503.*the cache lacks"):
        nf.load("owner/name")
    disconnect()
    with pytest.raises(nf.CheckpointError, match=r"the cache lacks (a )?tokenizer") as caught:
        nf.load("owner/name")
    assert value_of(str(caught.value).partition("has is in ")[2].partition(",")[0]) == 1


def test_a_gated_model_gives_the_hub_s_reason(hub):
    hub.gated.add("owner/name")
    for call in (nf.load, inspect_checkpoint):
        with pytest.raises(nf.CheckpointError, match=f"{GATED}.*hf auth login"):
            call("owner/name")


def test_the_remedy_for_a_damaged_download_works(hub):
    shard = next(iter(nf.load("owner/name").source.files))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(nf.CheckpointError, match="--force-download"):
        nf.load("owner/name")
    huggingface_hub.snapshot_download("owner/name", force_download=True)
    assert value_of("owner/name") == 1


def test_a_full_cache_is_not_blamed_on_the_network(hub, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", full)
    with pytest.raises(nf.CheckpointError, match="could not store owner/name's files: No space"):
        nf.load("owner/name")


@pytest.mark.parametrize("name", ["owner/split", "owner/split/model-00001-of-00002.gguf"])
def test_a_split_gguf_is_fetched_with_all_its_parts(hub, tmp_path, name):
    write(tmp_path / "plain", {key: np.ones((64, 64), np.float32) for key in ("a.weight", "b.weight")}, {})
    quantize_checkpoint(tmp_path / "plain", "mxfp4", tmp_path / "split", dialect="gguf", max_shard_bytes=2200)
    hub.push("owner/split", tmp_path / "split")
    assert len(inspect_checkpoint(name)["files"]) == 2
    assert list(nf.load(name)) == ["a.weight", "b.weight"]


def test_a_pipeline_is_quantized_without_downloading_what_is_left_out(hub, tmp_path):
    counter = itertools.count(1)  # the cache would not download a second file with the same contents

    def weights():
        return {"blocks.0.attn.to_q.weight": np.full((64, 64), next(counter), np.float32)}

    for name in ("transformer", "vae"):
        (folder := tmp_path / "pipeline" / name).mkdir(parents=True)
        (folder / "config.json").write_text('{"_class_name": "Acme"}')
        for variant in ("", ".fp16"):
            save_file(weights(), folder / f"diffusion_pytorch_model{variant}.safetensors")
    save_file(weights(), tmp_path / "pipeline/single-file.safetensors")
    (tmp_path / "pipeline/model_index.json").write_text('{"transformer": [], "vae": []}')
    hub.push("owner/pipeline", tmp_path / "pipeline")
    report = quantize_checkpoint("owner/pipeline", "nvfp4", "out")
    assert [nf.load(f"out/{name}").dialect for name in ("transformer", "vae")] == ["compressed-tensors", "plain"]
    assert len(report.left_out) == 3
    assert "vae/diffusion_pytorch_model.safetensors" in hub.sent
    assert not report.left_out.keys() & hub.sent.keys()
