"""Our reader and writer against the safetensors package, and against damaged files."""

import contextlib
import json
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from narrowfloat import CheckpointError
from narrowfloat.checkpoints.containers.safetensors import TensorSpec, Writer, read

TENSORS = {
    "bytes": np.arange(3, dtype=np.uint8),
    "matrix \N{SNOWMAN}": np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16),
    "scalar": np.array(1.5),
    "empty": np.zeros((0, 4), np.float32),
    "flags": np.array([True, False]),
}
GOOD = save(TENSORS, {"format": "pt"})


def file_with(header, n_bytes):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(n_bytes)


def entry(begin, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [end - begin] if shape is None else shape, "data_offsets": [begin, end]}


def test_reads_what_the_package_writes(tmp_path):
    (tmp_path / "a").write_bytes(GOOD)
    file = read(tmp_path / "a")
    assert file.metadata == {"format": "pt"}
    found = {name: (tensor.spec.shape, tensor.data.tobytes()) for name, tensor in file.tensors.items()}
    assert found == {name: (array.shape, array.tobytes()) for name, array in TENSORS.items()}
    values = file.tensors["matrix \N{SNOWMAN}"].to_numpy()
    assert values.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert not values.flags.writeable and not values.flags.owndata


def test_misaligned_floats_come_out_aligned(tmp_path):
    header = json.dumps({"x": entry(0, 4, "F32", [1])}).ljust(101)
    (tmp_path / "a").write_bytes(file_with(header, 0) + np.float32(2.5).tobytes())
    values = read(tmp_path / "a").tensors["x"].to_numpy()
    assert values.flags.aligned and values.tolist() == [2.5]


def test_the_package_reads_what_we_write_and_it_is_aligned(tmp_path):
    tensors = {
        "fp4": (TensorSpec("F4", (2, 3)), np.array([1, 2, 3], np.uint8)),
        "fp6": (TensorSpec("F6_E2M3", (4,)), np.array([4, 5, 6], np.uint8)),
        "transposed": (TensorSpec("F32", (3, 2)), np.arange(6, dtype=np.float32).reshape(2, 3).T),
        "empty": (TensorSpec("BF16", (0,)), np.zeros(0, ml_dtypes.bfloat16)),
        "scalar": (TensorSpec("I64", ()), np.array(7)),
    }
    with Writer(tmp_path / "a", {name: spec for name, (spec, _) in tensors.items()}, {"k": "v"}) as file:
        for name, (_, data) in tensors.items():
            file.write(name, data)
    found = safetensors.deserialize((tmp_path / "a").read_bytes())
    assert {name: (TensorSpec(t["dtype"], tuple(t["shape"])), t["data"]) for name, t in found} == {
        name: (spec, data.tobytes()) for name, (spec, data) in tensors.items()
    }
    assert read(tmp_path / "a").tensors["scalar"].data.ctypes.data % 8 == 0
    assert read(tmp_path / "a").tensors["transposed"].data.ctypes.data % 4 == 0


@pytest.mark.parametrize(
    ("writes", "message"),
    [([], "never written"), ([("x", 3)], "3 bytes, not 2"), ([("y", 2)], "not declared"), ([("x", 2)] * 2, "already")],
)
def test_a_misused_writer_leaves_no_valid_file(tmp_path, writes, message):
    with (
        pytest.raises(CheckpointError, match=message),
        Writer(tmp_path / "a", {"x": TensorSpec("U8", (2,))}, {}) as file,
    ):
        for name, n_bytes in writes:
            file.write(name, np.zeros(n_bytes, np.uint8))
    with pytest.raises(CheckpointError):
        read(tmp_path / "a")


DAMAGED = {
    "is empty": b"",
    "not a safetensors file": b"\xff" * 100,
    "ends inside its header": GOOD[:20],
    "is truncated": GOOD[:-1],
    "data after its last tensor": GOOD + b"\0",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "web page": b"\n<!DOCTYPE html><html>404</html>",
    "pickle": pickle.dumps({"a": 1}),
    "zip": b"PK\x03\x04" + bytes(100),
    "not valid JSON": file_with('{"a": ', 0),
    "nested too deeply": file_with('{"a":' + "[" * 100_000, 0),
    "'a' twice": file_with(f'{{"a": {json.dumps(entry(0, 1))}, "a": {json.dumps(entry(1, 2))}}}', 2),
    "'same' twice": file_with('{{"same": {0}, "same": {0}}}'.format(json.dumps(entry(0, 1))), 1),
    "the limit is 100,000,000": (10**8 + 1).to_bytes(8, "little") + b"{",
    "too large even for an empty": file_with({"a": entry(0, 0, shape=[0, 2**62, 2**62])}, 0),
    "'b' overlaps": file_with({"a": entry(0, 2), "b": entry(1, 3)}, 3),
    "'b' leaves a gap": file_with({"a": entry(0, 1), "b": entry(2, 3)}, 3),
    "'a' has the unknown dtype": file_with({"a": entry(0, 1, "F7")}, 1),
    "'a' is F32 of shape": file_with({"a": entry(0, 4, "F32", [2])}, 4),
    "'a' is F4 of shape": file_with({"a": entry(0, 2, "F4", [3])}, 2),
    "not whole numbers": file_with({"a": entry(0, 1, shape=[-1, -1])}, 1),
    "from 0 to": file_with({"a": entry(0, 1, shape=[True])}, 1),
    "65 dimensions": file_with({"a": entry(0, 1, shape=[1] * 65)}, 1),
    "'a' should have a dtype": file_with({"a": [1]}, 0),
    "strings to strings": file_with({"__metadata__": {"a": 1}}, 0),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_refused_by_name_and_cause(tmp_path, cause):
    (tmp_path / "broken.safetensors").write_bytes(DAMAGED[cause])
    with pytest.raises(CheckpointError, match=rf"broken\.safetensors.*{cause}"):
        read(tmp_path / "broken.safetensors")


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.integers(0, len(GOOD) - 1), st.sampled_from([bytes([byte]) for byte in b'0129-.,"[]{}eF\0\xff']))
def test_a_changed_byte_is_refused_or_read_as_the_package_reads_it(tmp_path_factory, position, byte):
    content = GOOD[:position] + byte + GOOD[position + 1 :]
    path = tmp_path_factory.mktemp("fuzz") / "a"
    path.write_bytes(content)
    with contextlib.suppress(CheckpointError):
        ours = {name: tensor.data.tobytes() for name, tensor in read(path).tensors.items()}
        assert ours == {name: tensor["data"] for name, tensor in safetensors.deserialize(content)}


def test_a_long_header_of_escapes_takes_memory_in_proportion(tmp_path):
    text = '"' * 3_000_000
    with Writer(tmp_path / "a", {}, {"text": text}):
        pass
    tracemalloc.start()
    try:
        found, peak = read(tmp_path / "a").metadata["text"], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == text and peak < 3 * (tmp_path / "a").stat().st_size
