"""GGUF files, whole, damaged and split, and the ways to them."""

import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowfloat as nf
from narrowfloat.checkpoints import inspect_checkpoint
from narrowfloat.checkpoints.containers.gguf import LazyArray, Writer, read
from narrowfloat.checkpoints.containers.interface import TensorSpec
from narrowfloat.errors import CheckpointError


def text(string):
    return struct.pack("<Q", len(string)) + string.encode()


def field(key, kind, layout, *values):
    return text(key) + struct.pack(f"<I{layout}", kind, *values)


def tensor(name, lengths=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(lengths)}QIQ", len(lengths), *lengths, kind, offset)


def file_with(fields=(), tensors=(), n_bytes=0):
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(fields)) + b"".join([*fields, *tensors])
    return header + bytes(-len(header) % 32 + n_bytes)


GOOD = file_with(
    [
        field("general.architecture", 8, "") + text("llama"),
        field("llama.attention.head_count", 4, "I", 1),
        field("llama.embedding_length", 4, "I", 8),
        field("words", 9, "IQ", 8, 2) + text("a") + text("bc"),
        field("numbers", 9, "IQ2f", 6, 2, 1, 2),
    ],
    [
        tensor("token_embd.weight", (8, 1)),
        tensor("blk.0.attn_q.weight", (64, 2), 40, 32),
        tensor("blk.0.attn_q.scale", (1,), 0, 128),
    ],
    132,
)
DAMAGED = {
    "is empty": b"",
    "is not a GGUF file": b"\xff" * 100,
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1 of": b"GGUF" + struct.pack("<IQQ", 1, 0, 0),
    "version 4 of": b"GGUF" + struct.pack("<IQQ", 4, 0, 0),
    "tensors, and the limit is 1,000,000": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "fields, and the limit is 100,000": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60),
    "strings, and the limit is 4,000,000": file_with([field("a", 9, "IQ", 8, 2**60)]),
    "header, and the limit is 100,000,000": file_with([field("a", 9, "IQ", 6, 2**60)]),
    "bytes of header": file_with([field("a", 9, "IQQ", 8, 2, 2**64 - 1)]),
    "ends inside its header": GOOD[:60],
    "is truncated: it has": GOOD[:-1],
    "data after its last tensor": GOOD + bytes(32),
    "two fields named 'a'": file_with([field("a", 0, "B", 1)] * 2),
    "'a' of the unknown type 13": file_with([field("a", 13, "")]),
    "items of type 9": file_with([field("a", 9, "IQ", 9, 1)]),
    "alignment 0": file_with([field("general.alignment", 4, "I", 0)]),
    "alignment 24": file_with([field("general.alignment", 4, "I", 24)]),
    "two tensors named 'a'": file_with([], [tensor("a"), tensor("a", offset=32)], 64),
    "not UTF-8": GOOD.replace(b"words", b"\xffords"),
    "'b' overlaps": file_with([], [tensor("a", (16,)), tensor("b", offset=32)], 64),
    "'a' leaves a gap": file_with([], [tensor("a", offset=2**63)], 32),
    "65 dimensions": file_with([], [tensor("a", (1,) * 65)], 32),
    "too large": file_with([], [tensor("a", (0, 2**62, 2**62))]),
    "unknown ggml type 999": file_with([], [tensor("a", kind=999)], 32),
    "not in blocks of 64": file_with([], [tensor("a", (32, 2), 40)], 36),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_refused_by_name_and_cause(tmp_path, cause):
    (tmp_path / "broken.gguf").write_bytes(DAMAGED[cause])
    with pytest.raises(CheckpointError, match=rf"broken\.gguf.*{cause}"):
        nf.load(tmp_path / "broken.gguf")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    for length in range(len(GOOD)):
        (path := tmp_path / f"{length}.gguf").write_bytes(GOOD[:length])
        with pytest.raises(CheckpointError):
            read(path)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.integers(0, len(GOOD) - 1), st.sampled_from([0, 1, 2, 8, 9, 39, 64, 255]), max_size=3))
def test_changed_bytes_are_refused_or_read_as_the_package_reads_them(tmp_path_factory, changes):
    path = tmp_path_factory.mktemp("changed") / "a.gguf"
    path.write_bytes(bytes(changes.get(position, byte) for position, byte in enumerate(GOOD)))
    try:
        ours = read(path).tensors
        dict(nf.load(path))
    except CheckpointError:
        assert changes
        return
    theirs = {each.name: each.data.tobytes() for each in gguf.GGUFReader(path).tensors}
    assert {name: each.data.tobytes() for name, each in ours.items()} == theirs


def test_the_package_reads_every_kind_of_field(tmp_path):
    numbers = {code: np.dtype(code).type(1) for code in "BbHhIif?Qqd"}
    lists = {
        "words": ["é", ""],
        "array": np.array([1.5, 2], np.float32),
        "kept": LazyArray(1, struct.pack("<IQB", 0, 1, 7)),
    }
    with Writer(tmp_path / "a", {"x": TensorSpec("I16", (2, 3))}, {**numbers, **lists, "text": "ü"}) as file:
        file.write("x", np.arange(6, dtype=np.int16))
    theirs = gguf.GGUFReader(tmp_path / "a")
    assert [theirs.fields[key].contents() for key in (*lists, "text")] == [["é", ""], [1.5, 2], [7], "ü"]
    assert theirs.tensors[0].data.tolist() == [[0, 1, 2], [3, 4, 5]]
    for code, number in numbers.items():
        assert theirs.fields[code].parts[-1].dtype == read(tmp_path / "a").fields[code].dtype == number.dtype


def write_split(folder, name="model.gguf", alignment=None, **options):
    folder.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(folder / name, "bert", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_token_list(["a" * 1000] * 3000)
    writer.add_tensor("a.weight", np.full((1, 36), 0x77, np.uint8), raw_dtype=gguf.GGMLQuantizationType.NVFP4)
    writer.add_tensor("a.scale", np.array([0.5], np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("*.gguf"))


def test_another_alignment_is_followed(tmp_path):
    (path,) = write_split(tmp_path, alignment=256)
    assert nf.dequantize(nf.load(path)["a.weight"], "float32")[0, 0] == 6 * 240 / 2


def test_a_scale_in_another_part_is_found_from_any_part_and_from_the_folder(tmp_path):
    parts = write_split(tmp_path / "é", split_max_tensors=1)
    (tmp_path / "é/config.json").write_text('{"quantization_config": {"quant_method": "mxfp4"}}')
    assert len(parts) == 2
    for path in (*parts, tmp_path / "é"):
        checkpoint = nf.load(path)
        assert (checkpoint.dialect, checkpoint.config) == ("gguf", None)
        assert nf.dequantize(checkpoint["a.weight"], "float32")[0, 0] == 6 * 240 / 2


def test_a_part_without_the_others_can_only_be_inspected(tmp_path):
    first, second = write_split(tmp_path, split_max_tensors=1)
    second.unlink()
    with pytest.raises(CheckpointError, match=r"00002-of-00002\.gguf is missing"):
        nf.load(tmp_path)
    assert inspect_checkpoint(first)["totals"]["tensors"] == 1
    with pytest.raises(CheckpointError, match=r"split\.count = 2, but the files make it 1"):
        nf.load(first.rename(tmp_path / "renamed.gguf"))


def test_a_folder_with_several_models_is_refused(tmp_path):
    write_split(tmp_path, "a.gguf")
    write_split(tmp_path, "b.gguf", split_max_tensors=1)
    with pytest.raises(CheckpointError, match=r"2 GGUF models, such as a\.gguf and b-00001-of-00002\.gguf"):
        nf.load(tmp_path)


def test_integer_types_are_refused_by_name_but_listed(tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(file_with([], [tensor("a.weight", (256, 2), 12)], 288))
    with pytest.raises(CheckpointError, match=r"'a\.weight' is Q4_K"):
        nf.load(path)
    (row,) = inspect_checkpoint(path)["tensors"]
    assert (row["dtype"], row["shape"], row["bits_per_value"]) == ("Q4_K", [2, 256], 4.5)
    assert nf.load(path, dialect="plain")["a.weight"].shape == (2, 144)


def test_other_formats_do_not_import_the_gguf_package(tmp_path):
    nf.save(tmp_path / "a.safetensors", {"x": np.ones(2)})
    program = "import sys, narrowfloat as nf, narrowfloat.cli; nf.load(sys.argv[1]); assert 'gguf' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.safetensors"], check=True)
