"""Our .ptd reader and writer against the executorch package, and against damaged files."""

import math
import pickle
import struct
import subprocess
import sys

import flatbuffers
import numpy as np
import pytest
import torch
from executorch.exir._serialize._cord import Cord
from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
from executorch.exir.scalar_type import ScalarType
from executorch.exir.tensor_layout import TensorLayout
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowfloat as nf
from narrowfloat.checkpoints.containers import flatbuffer
from narrowfloat.checkpoints.containers.interface import BITS, NUMPY_DTYPES, TensorSpec
from narrowfloat.checkpoints.containers.ptd import DTYPES, Writer, read
from narrowfloat.checkpoints.storage import jsonfile

THEIR_NAMES = {
    **{"U8": "BYTE", "I8": "CHAR", "I16": "SHORT", "I32": "INT", "I64": "LONG", "BOOL": "BOOL"},
    **{"U16": "UINT16", "U32": "UINT32", "U64": "UINT64", "F16": "HALF", "F32": "FLOAT", "F64": "DOUBLE"},
    **{"BF16": "BFLOAT16", "F8_E4M3": "FLOAT8E4M3FN", "F8_E5M2": "FLOAT8E5M2"},
    **{"F8_E4M3FNUZ": "FLOAT8E4M3FNUZ", "F8_E5M2FNUZ": "FLOAT8E5M2FNUZ"},
}
SPECS = {
    **{dtype: TensorSpec(dtype, (2, 3)) for dtype in THEIR_NAMES},
    "scalar \N{SNOWMAN}": TensorSpec("F32", ()),
    "empty": TensorSpec("F8_E5M2", (0, 2**31 - 1)),
    "blob": TensorSpec("U8", (131,), opaque=True),
}


def noise(spec):
    return np.random.default_rng([spec.nbytes, *spec.dtype.encode()]).bytes(spec.nbytes)


def their_layout(spec):
    if spec.opaque:
        return None
    return TensorLayout(ScalarType[THEIR_NAMES[spec.dtype]], list(spec.shape), list(range(len(spec.shape))))


def serialize(path, buffers, entries):
    named_data = {key: DataEntry(index, 1, layout) for key, (index, layout) in entries.items()}
    path.write_bytes(bytes(FlatTensorSerializer().serialize(DataPayload(buffers, named_data))))
    return path


def deserialize(path):
    payload = FlatTensorSerializer().deserialize(Cord(path.read_bytes()))
    return {key: (each.tensor_layout, payload.buffers[each.buffer_index]) for key, each in payload.named_data.items()}


def write(path, specs, metadata):
    with Writer(path, specs, metadata) as file:
        for name, spec in reversed(specs.items()):
            file.write(name, np.frombuffer(noise(spec), np.uint8))
    return path


def contents(file):
    return {name: (tensor.spec, tensor.data.tobytes()) for name, tensor in file.tensors.items()}


def test_their_deserializer_reads_what_we_write(tmp_path):
    assert set(THEIR_NAMES) == DTYPES
    assert deserialize(write(tmp_path / "a", SPECS, {"k": "v"})) == {
        "__metadata__": (None, b'{"k":"v"}'),
        **{name: (their_layout(spec), noise(spec)) for name, spec in SPECS.items()},
    }
    assert deserialize(write(tmp_path / "b", {}, {})) == {}


def test_we_read_what_their_serializer_writes(tmp_path):
    entries = {name: (index, their_layout(spec)) for index, (name, spec) in enumerate(SPECS.items())}
    file = read(serialize(tmp_path / "a", [noise(spec) for spec in SPECS.values()], entries))
    assert contents(file) == {name: (spec, noise(spec)) for name, spec in SPECS.items()}
    assert file.metadata == {} and not file.tensors["F32"].to_numpy().flags.owndata


def test_keys_may_share_a_segment_and_lay_it_out_differently(tmp_path):
    values = torch.arange(120.0).reshape(2, 3, 4, 5)
    stored = values.to(memory_format=torch.channels_last)
    entries = {"channels last": (0, TensorLayout.from_tensor(stored)), "bytes": (0, None)}
    tensors = read(serialize(tmp_path / "a", [bytes(stored.untyped_storage())], entries)).tensors
    assert tensors["channels last"].to_numpy().tolist() == values.tolist()
    assert tensors["bytes"].start == tensors["channels last"].start and tensors["bytes"].order is None


@st.composite
def specs(draw):
    shape = tuple(draw(st.lists(st.integers(0, 5), max_size=4)))
    dtype = draw(st.sampled_from([None, *sorted(DTYPES)]))
    return TensorSpec(dtype, shape) if dtype else TensorSpec("U8", (math.prod(shape),), opaque=True)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.dictionaries(st.text(st.characters(codec="utf-8", exclude_characters="\0")), specs(), max_size=5),
    st.dictionaries(st.text(), st.text(), max_size=3),
)
def test_anything_comes_back_in_order_and_aligned(tmp_path_factory, specs, metadata):
    file = read(write(tmp_path_factory.mktemp("round") / "a", specs, metadata))
    assert list(contents(file).items()) == [(name, (spec, noise(spec))) for name, spec in specs.items()]
    assert file.metadata == metadata and all(tensor.start % 128 == 0 for tensor in file.tensors.values())


@pytest.mark.parametrize(
    ("name", "spec", "cause"),
    [
        *(
            ("x", TensorSpec(dtype, (8,)), f"is {dtype}, for which ExecuTorch has no")
            for dtype in sorted(set(BITS) - DTYPES)
        ),
        ("x", TensorSpec("U8", (2**31,)), "sizes below 2"),
        ("x", TensorSpec("U8", (1,) * 65), "up to 64 sizes"),
        ("__metadata__", TensorSpec("U8", (1,)), "kept for the file's metadata"),
        ("a\0b", TensorSpec("U8", (1,)), "NUL"),
        ("\ud800", TensorSpec("U8", (1,)), "surrogate"),
    ],
)
def test_what_the_format_cannot_say_is_not_written(tmp_path, name, spec, cause):
    with pytest.raises(nf.CheckpointError, match=rf"a\.ptd: tensor .*{cause}"):
        Writer(tmp_path / "a.ptd", {name: spec}, {})


@pytest.mark.parametrize(
    ("module", "limit"), [(flatbuffer, "MAX_TABLES"), (flatbuffer, "MAX_BYTES"), (jsonfile, "MAX_BYTES")]
)
def test_a_header_over_a_limit_is_neither_read_nor_written(tmp_path, monkeypatch, module, limit):
    path = write(tmp_path / "a", SPECS, {"k": "v" * 50})
    monkeypatch.setattr(module, limit, 50)
    with pytest.raises(nf.CheckpointError, match="limit"):
        read(path)
    with pytest.raises(nf.CheckpointError, match="too large to be read"):
        write(tmp_path / "b", SPECS, {"k": "v" * 50})


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    path = write(tmp_path / "a", {}, {})
    monkeypatch.setitem(sys.modules, "flatbuffers", None)
    for use in (lambda: read(path), lambda: write(tmp_path / "b", {}, {})):
        with pytest.raises(nf.UnavailableError, match="pip install flatbuffers"):
            use()


def test_no_framework_is_imported(tmp_path):
    program = """
import sys, numpy as np, narrowfloat as nf, narrowfloat.checkpoints.containers.ptd
assert "flatbuffers" not in sys.modules
nf.save("a.ptd", {"x": nf.cast(np.ones(2), "e5m2")})
assert nf.load("a.ptd")["x"].shape == (2,) and not {"torch", "executorch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def file_with(entries, segments=((0, 4),), data=bytes(4), version=0, repeat=1):
    """A file that says anything. An entry is a key, a segment, and perhaps a scalar type, sizes and a dim_order."""
    builder = flatbuffers.Builder()
    child, integer = builder.PrependUOffsetTRelativeSlot, builder.PrependUint64Slot

    def table(*fields):
        builder.StartObject(len(fields))
        for field, (prepend, value) in enumerate(fields):
            prepend(field, value, 0)
        return builder.EndObject()

    def vector(tables):
        builder.StartVector(4, len(tables), 4)
        for each in reversed(tables):
            builder.PrependUOffsetTRelative(each)
        return child, builder.EndVector()

    def layout(number, sizes, order):
        vectors = np.array(sizes, np.int32), np.array(order, np.uint8)
        return table((integer, number), *((child, builder.CreateNumpyVector(each)) for each in vectors))

    named_data = [
        table((child, builder.CreateString(key)), (integer, index), (child, layout(*rest) if rest else 0))
        for key, index, *rest in entries
    ]
    spans = [table((integer, offset), (integer, size)) for offset, size in segments]
    builder.Finish(table((integer, version), vector(spans * repeat), vector(named_data)), b"FT01")
    root, body = int.from_bytes(builder.Output()[:4], "little"), bytes(builder.Output()[8:])
    header = struct.pack("<I4s4sI4Q8x", root + 48, b"FT01", b"FH01", 40, 48, 8 + len(body), 56 + len(body), len(data))
    return header + body + data


def patched(content, position, code, value):
    return content[:position] + struct.pack(code, value) + content[position + struct.calcsize(code) :]


@pytest.mark.parametrize(
    "name", ["complex32", "complex64", "complex128", "qint8", "quint8", "qint32", "quint4x2", "quint2x4", "bits16"]
)
def test_other_scalar_types_are_listed_and_not_misread(tmp_path, name):
    number = {key.lower(): each.value for key, each in ScalarType.__members__.items()}[name]
    n_bytes = 6 * getattr(torch, name).itemsize
    (tmp_path / "a").write_bytes(file_with([("x", 0, number, [2, 3], [1, 0])], [(0, n_bytes)], bytes(n_bytes)))
    tensor = read(tmp_path / "a").tensors["x"]
    assert tensor.spec == (
        TensorSpec("C64", (2, 3)) if name == "complex64" else TensorSpec("U8", (n_bytes,), opaque=True)
    )
    assert tensor.to_numpy().shape == tensor.spec.shape


GOOD = file_with(
    [("a", 0, 24, [2, 2], [1, 0]), ("b", 1), ("__metadata__", 2)], [(0, 4), (4, 1), (5, 2)], b"\1\2\3\4\5{}"
)
KEY_LENGTH = GOOD.index(b"__metadata__") - 4
DAMAGED = {
    "is empty": b"",
    "not an ExecuTorch .ptd": b"\xff" * 100,
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "web page": b"<!DOCTYPE html><html>404</html>",
    "pickle": pickle.dumps({"a": 1}),
    "other kind of file": GOOD.replace(b"FT01", b"ET12"),
    "has the format FT02": GOOD.replace(b"FT01", b"FT02"),
    "no FH01 header": GOOD.replace(b"FH01", b"FH02"),
    "has 32 bytes, which is too few": patched(GOOD, 12, "<I", 32),
    "version 1, and narrowfloat reads up to 0": file_with([], version=1),
    "is truncated": patched(GOOD, 24, "<Q", 2**64 - 1),
    "inside its header": patched(GOOD, 32, "<Q", 56),
    "refers to 4 bytes at 2,147,483,648": patched(GOOD, 0, "<I", 2**31),
    "has no table": patched(GOOD, 0, "<I", 48),
    "refers to 4,294,967,295 bytes": patched(GOOD, KEY_LENGTH, "<I", 2**32 - 1),
    "not UTF-8": file_with([(b"\xff", 0)]),
    "reuses its own parts": file_with([], [(1, 2)], repeat=1000),
    "segment 0 ends 1 bytes past": file_with([], [(1, 4)]),
    "segment 0 ends 18,446": file_with([], [(2**64 - 1, 2)]),
    "segment 0 overlaps segment 1": file_with([], [(2, 2), (0, 3)]),
    "'a' is used twice": file_with([("a", 0), ("a", 0)]),
    "'a' is in segment 1, but there are only 1": file_with([("a", 1)]),
    "'a' has the unknown scalar type 44": file_with([("a", 0, 44, [4], [0])]),
    "'a' takes 8 bytes, but its segment has 4": file_with([("a", 0, 6, [2], [0])]),
    "'a' takes 3 bytes, but its segment has 4": file_with([("a", 0, 0, [3], [0])]),
    r"'a' has the impossible shape \[-2": file_with([("a", 0, 0, [-2, -2], [0, 1])]),
    r"'a' has the impossible shape \[0": file_with([("a", 0, 0, [0, *[2**30] * 3], range(4))], [(0, 0)]),
    r"'a' has 2 dimensions, but the dim_order \[1, 1\]": file_with([("a", 0, 0, [2, 2], [1, 1])]),
    r"'a' has 2 dimensions, but the dim_order \[\]": file_with([("a", 0, 0, [2, 2], [])]),
    "65 numbers where the limit is 64": file_with([("a", 0, 6, [1] * 65, range(65))]),
    "__metadata__ is not valid JSON": file_with([("__metadata__", 0)], data=b"{{{{"),
    "the key 'a' twice": file_with([("__metadata__", 0)], [(0, 15)], b'{"a":"","a":""}'),
    "strings to strings": file_with([("__metadata__", 0)], [(0, 7)], b'{"a":1}'),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_refused_by_name_and_cause(tmp_path, cause):
    (tmp_path / "broken.ptd").write_bytes(DAMAGED[cause])
    with pytest.raises(nf.CheckpointError, match=rf"broken\.ptd.*{cause}"):
        read(tmp_path / "broken.ptd")


def test_every_truncation_is_refused(tmp_path):
    for length in range(8, len(GOOD)):
        (tmp_path / "a").write_bytes(GOOD[:length])
        with pytest.raises(nf.CheckpointError, match="is truncated"):
            read(tmp_path / "a")


def test_any_changed_byte_is_refused_or_gives_tensors_inside_the_file(tmp_path):
    n_read = 0
    for position, byte in enumerate(GOOD):
        for changed in {0, 0xFF, byte ^ 1, byte ^ 4, byte ^ 0x80}:
            (tmp_path / "a").write_bytes(patched(GOOD, position, "B", changed))
            try:
                file = read(tmp_path / "a")
            except nf.CheckpointError as error:
                assert str(tmp_path / "a") in str(error)
                continue
            n_read += 1
            for tensor in file.tensors.values():
                values = tensor.to_numpy()
                assert (values.shape, values.dtype) == (tensor.spec.shape, NUMPY_DTYPES[tensor.spec.dtype])
    assert n_read > 100


def test_every_dtype_and_scheme_comes_back_from_a_file_that_they_read(tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 45)).astype(np.float32)
    arrays = {name: nf.cast(abs(x), name) for name in nf.DTYPES}
    quantized = {name: nf.quantize(x, name) for name in nf.SCHEMES}
    quantized["swizzled"] = nf.quantize(x.T, "nvfp4", axis=-2, layout="cublas")
    nf.save(tmp_path / "a.ptd", arrays | quantized)
    loaded, theirs = nf.load(tmp_path / "a.ptd"), deserialize(tmp_path / "a.ptd")

    for name, value in (arrays | quantized).items():
        assert repr(loaded[name]) == repr(value)
        np.testing.assert_array_equal(nf.dequantize(loaded[name]), nf.dequantize(value))
    assert set(theirs) == {"__metadata__", *(part for entry in loaded.entries.values() for part in entry.parts)}
    for name, array in arrays.items():
        layout, data = theirs[name]
        assert (layout and layout.scalar_type) == nf.FOREIGN_CODES[array.dtype].executorch
        assert array.dtype.bits < 8 or data == array.tobytes()
