"""Kills, Ctrl-C and a full disk at every point of each way of writing; and sources that change while they are read."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from faults import check_every_stop, contents
from small_checkpoints import CONFIG, K, Q, V, weights, write

import narrowfloat as nf
from narrowfloat.checkpoints import compare_checkpoints, convert_checkpoint, quantize_checkpoint
from narrowfloat.checkpoints.sources.replacing import NEW, replacing_model
from narrowfloat.checkpoints.storage.staging import staged_file

X = np.arange(128, dtype=np.float32).reshape(2, 64)


@pytest.fixture
def stride(request):
    return 1 if request.config.getoption("all_cases") else 4


@pytest.fixture
def plain(tmp_path):
    return write(tmp_path / "plain", {name: weights()[name] for name in (Q, K)})


@pytest.fixture
def packed(plain, tmp_path):
    return quantize_checkpoint(plain, "mxfp4", tmp_path / "packed").output


@pytest.fixture
def start(tmp_path):
    (tmp_path / "start").mkdir()
    (tmp_path / "start" / "notes.txt").write_text("mine")
    return tmp_path / "start"


@pytest.mark.parametrize("to", ["quantize", "gguf", "bfloat16"])
def test_a_job_can_be_stopped_anywhere(plain, packed, start, tmp_path, stride, to):
    def work(folder):
        if to == "quantize":
            quantize_checkpoint(plain, "mxfp4", folder / "out", max_shard_bytes=1)
        else:
            convert_checkpoint(
                packed, to, folder / "out", loaders="narrowfloat", max_shard_bytes=1 if to == "gguf" else 10**6
            )

    sources = contents(plain), contents(packed)
    check_every_stop(work, start, tmp_path, stride)
    assert (contents(plain), contents(packed)) == sources


@pytest.mark.parametrize("name", ["a.safetensors", "a.ptd"])
def test_save_can_be_stopped_anywhere(start, tmp_path, stride, name):
    nf.save(start / name, {"old": X})
    tensors = {"q": nf.quantize(X, "nvfp4"), "x": X}
    check_every_stop(lambda folder: nf.save(folder / name, tensors), start, tmp_path, stride)


def test_replacing_a_model_can_be_stopped_anywhere(tmp_path, stride):
    old = write(tmp_path / "old", {Q: X, K: X}, n_shards=2)
    new = write(tmp_path / "new", {Q: -X, K: -X, V: X}, {**CONFIG, "is_new": True}, n_shards=3)
    (old / "tokenizer.json").write_text("the only copy")
    (new / "tokenizer.json").unlink()

    def work(folder):
        with replacing_model(folder) as scratch:
            (scratch / NEW).mkdir()
            for path in (*new.iterdir(), folder / "tokenizer.json"):
                (scratch / NEW / path.name).write_bytes(path.read_bytes())

    def is_one_model_after_the_remedy(killed):
        folder = shutil.copytree(killed, killed.with_suffix(".mended"))
        with pytest.raises(nf.CheckpointError, match="is between two models") as refusal:
            nf.load(folder)
        files, hidden = re.search("move any files in (.*) into it, and remove (.*)", str(refusal.value)).groups()
        for path in Path(files).glob("*"):
            path.replace(folder / path.name)
        shutil.rmtree(hidden)
        found = nf.load(folder)
        assert (folder / "tokenizer.json").read_text() == "the only copy"
        is_new = found.config.get("is_new", False)
        return len(found) == 2 + is_new and all((found[name] == (-X if is_new else X)).all() for name in (Q, K))

    check_every_stop(work, old, tmp_path, stride, may_be_between=is_one_model_after_the_remedy)


def test_a_journal_cannot_move_files_outside_its_folder(start, tmp_path):
    (scratch := start / ".model.partial").mkdir()
    (scratch / "moves.json").write_text('{"../moved.txt": "notes.txt"}')
    with pytest.raises(nf.CheckpointError, match="outside its folder"), replacing_model(start):
        pass
    assert (start / "notes.txt").exists()


def test_writers_of_one_file_leave_each_other_alone(start):
    with staged_file(path := start / "a.safetensors") as first:
        first.write_text("first")
        nf.save(path, {"x": X})
    assert contents(start) == {"a.safetensors": b"first", "notes.txt": b"mine"}


def test_another_user_s_folder_is_not_written_into(start, monkeypatch):
    (theirs := start / ".a.safetensors.0.partial").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: theirs.stat().st_uid + 1)
    with staged_file(start / "a.safetensors") as temporary:
        temporary.write_text("mine")
        assert not any(theirs.iterdir())


def test_a_save_survives_another_one_removing_its_hidden_folder(start, monkeypatch):
    def removed_just_after_mkdir(path, *arguments, mkdir=os.mkdir):
        try:
            mkdir(path, *arguments)
        except FileExistsError:
            if str(path).endswith(".0.partial"):
                Path(path).rmdir()
            raise

    monkeypatch.setattr(os, "mkdir", removed_just_after_mkdir)
    nf.save(start / "a.safetensors", {"x": X})
    assert np.array_equal(nf.load(start / "a.safetensors")["x"], X)


def test_many_threads_may_save_one_file(start):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: nf.save(start / "a.safetensors", {"x": X * 0 + number}), range(40)))
    assert len(np.unique(nf.load(start / "a.safetensors")["x"])) == 1 and len(contents(start)) == 2


def test_two_threads_do_not_share_a_job(packed, tmp_path):
    def again(done, total):
        if done:
            with pytest.raises(nf.CheckpointError, match="another process is writing"):
                convert_checkpoint(packed, "float32", tmp_path / "out")

    convert_checkpoint(packed, "float32", tmp_path / "out", progress=again)
    assert len(nf.load(tmp_path / "out")) == 2


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\0\0")
    os.utime(path, (1, 1))  # the clock may not have moved


@pytest.mark.parametrize(
    ("change", "how"), [(lambda path: os.truncate(path, 8), "cut short"), (overwrite, "written to")]
)
@pytest.mark.parametrize("job", ["quantize", "convert", "compare"])
def test_a_source_that_changes_meanwhile_is_refused(plain, packed, start, job, change, how):
    def progress(done, total):
        if done:
            change((plain if job == "quantize" else packed) / "model.safetensors")

    with pytest.raises(nf.CheckpointError, match=rf"model\.safetensors was {how} while it was being read"):
        if job == "quantize":
            quantize_checkpoint(plain, "mxfp4", start / "out", progress=progress)
        elif job == "convert":
            convert_checkpoint(packed, "modelopt", start / "out", progress=progress)
        else:
            compare_checkpoints(plain, packed, progress=progress)
    assert list(contents(start)) == ["notes.txt"]


def test_an_extra_file_that_changes_meanwhile_is_refused(plain, start):
    for change, how in [(overwrite, "written to"), (Path.unlink, "removed")]:

        def progress(done, total, change=change):
            if done == total:
                change(plain / "tokenizer.json")

        with pytest.raises(nf.CheckpointError, match=rf"tokenizer\.json was {how}"):
            quantize_checkpoint(plain, "mxfp4", start / "out", progress=progress)
    assert list(contents(start)) == ["notes.txt"]


def test_save_refuses_a_checkpoint_that_was_written_to(packed, start):
    tensors = nf.load(packed)
    overwrite(packed / "model.safetensors")
    with pytest.raises(nf.CheckpointError, match="was written to"):
        nf.save(start / "a.safetensors", tensors)
    assert list(contents(start)) == ["notes.txt"]


def test_a_tensor_of_a_file_that_was_cut_short_is_refused(packed):
    tensors = nf.load(packed)
    os.truncate(packed / "model.safetensors", 0)
    with pytest.raises(nf.CheckpointError, match="was cut short"):
        tensors[Q]


def test_a_source_may_be_replaced_by_name_meanwhile(plain, packed, tmp_path):
    def progress(done, total):
        nf.save(plain / "model.safetensors", {"x": X})

    quantize_checkpoint(plain, "mxfp4", tmp_path / "out", progress=progress)
    assert contents(tmp_path / "out") == contents(packed)
