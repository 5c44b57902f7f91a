"""Sources as people have them."""

import json
import shutil

import pytest
from small_checkpoints import CONFIG, Q, weights, write

from narrowfloat import CheckpointError
from narrowfloat.checkpoints.sources.opening import open_source

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.fixture
def sharded(tmp_path):
    return write(tmp_path / "mod\N{LATIN SMALL LETTER E WITH GRAVE}le [1]", n_shards=2)


def assert_whole(source):
    found = {name: tensor.data.tobytes() for name, tensor in source.tensors.items()}
    assert found == {name: array.tobytes() for name, array in weights().items()}
    assert source.config == CONFIG


def point_index(folder, name, file):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][name] = file
    (folder / INDEX).write_text(json.dumps(index))


def test_a_folder_of_links_like_the_hub_cache(sharded, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for path in sharded.iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(path)
    assert_whole(open_source(tmp_path / "snapshot"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(sharded, encoding):
    for path in (sharded / "config.json", sharded / INDEX):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding=encoding, newline="\r\n")
    assert_whole(open_source(sharded))


def test_a_whole_file_wins_over_a_stale_index_and_finds_its_config(sharded, tmp_path):
    whole = write(tmp_path / "whole")
    shutil.copy(sharded / INDEX, whole)
    assert_whole(open_source(whole))
    assert_whole(open_source(whole / "model.safetensors"))


@pytest.mark.parametrize("file", ["../x.safetensors", "/x.safetensors", "a/../../x", "..\\x", "C:\\x", "a\0"])
def test_an_index_cannot_point_outside_its_folder(sharded, file):
    point_index(sharded, Q, file)
    with pytest.raises(CheckpointError, match="outside its folder"):
        open_source(sharded)


DAMAGE = {
    "00002.safetensors is missing": lambda folder: (folder / SECOND).unlink(),
    "restore the index": lambda folder: [(folder / name).unlink() for name in (INDEX, SECOND)],
    "'ghost', which no shard holds": lambda folder: point_index(folder, "ghost", FIRST),
    "also in another shard": lambda folder: shutil.copy(folder / FIRST, folder / SECOND),
    "should have a weight_map": lambda folder: (folder / INDEX).write_text('{"weight_map": []}'),
    "config.json is not valid JSON.*line 1": lambda folder: (folder / "config.json").write_text('{"a": 1,}'),
    "should hold a JSON object": lambda folder: (folder / "config.json").write_text("[]"),
    "tokenizer.json is a Git LFS": lambda folder: (folder / "tokenizer.json").write_text("version https://git-lfs"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_refused(sharded, message):
    DAMAGE[message](sharded)
    with pytest.raises(CheckpointError, match=message):
        open_source(sharded)


def test_what_is_not_a_whole_safetensors_model_is_refused(sharded, tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    for source, message in [
        (sharded / FIRST, "one shard of several"),
        (sharded / "config.json", "the model's folder"),
        (tmp_path, "is a pickle"),
        (tmp_path / "nothing", "does not exist"),
        ("models/nothing.safetensors", "does not exist"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            open_source(source)


def write_index(folder, files):
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


STALE = {
    "none": lambda folder: (folder / INDEX).unlink(),
    "of an earlier sharding": lambda folder: write_index(folder, {"old": "model-00001-of-00005.safetensors"}),
    "in the wrong shard": lambda folder: write_index(folder, {Q: SECOND, "model.norm.weight": FIRST}),
    "without a shard": lambda folder: write_index(folder, {Q: FIRST}),
    "beside old shards": lambda folder: (folder / "model-00001-of-00003.safetensors").touch(),
}


@pytest.mark.parametrize("kind", STALE)
def test_a_stale_index_is_no_obstacle_if_the_shards_are_whole(sharded, kind):
    STALE[kind](sharded)
    assert_whole(open_source(sharded))


@pytest.mark.parametrize("kind", ["none", "of an earlier sharding"])
@pytest.mark.parametrize("fault", ["a shard is missing", "two sets"])
def test_without_a_true_index_the_shards_must_leave_no_doubt(sharded, kind, fault):
    STALE[kind](sharded)
    if fault == "two sets":
        for number in (1, 2, 3):
            shutil.copy(sharded / FIRST, sharded / f"model-{number:05}-of-00003.safetensors")
    else:
        (sharded / SECOND).unlink()
    with pytest.raises(CheckpointError, match=r"restore the index|is missing"):
        open_source(sharded)
