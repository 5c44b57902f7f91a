"""`save` and `load`, against the safetensors package and against damage."""

import contextlib
import errno
import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
import version_1
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, assert_same_values, awkward

import narrowfloat as nf

X = awkward((6, 70), finite=True)
SEEDED = settings(max_examples=150, deadline=None, derandomize=True, database=None)
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 17, 40]), max_size=3).map(tuple)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


def round_trip(path, value, **options):
    nf.save(path, {"x": value})
    return nf.load(path, **options)["x"]


def rewrite(path, change):
    """Changes the description, or the stored tensors, through the safetensors package."""
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["narrowfloat"])
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    change(description, tensors)
    safetensors.torch.save_file(tensors, path, {"narrowfloat": json.dumps(description)})


@SEEDED
@given(st.sampled_from(list(nf.DTYPES)), SHAPES, st.booleans(), st.booleans(), st.sampled_from(["safetensors", "ptd"]))
def test_any_array(tmp_path_factory, dtype, shape, packed, transposed, suffix):
    array = nf.Array.from_codes(version_1.codes(dtype, shape), dtype, packed=packed)
    array = array.T if transposed else array
    back = round_trip(tmp_path_factory.mktemp("a") / f"a.{suffix}", array)
    assert (back.dtype, back.packed) == (array.dtype, True)
    np.testing.assert_array_equal(back.codes(), array.codes(), strict=True)


@SEEDED
@given(st.sampled_from(list(version_1.SCHEMES)), SHAPES, st.sampled_from(["safetensors", "ptd"]), st.data())
def test_any_quantized(tmp_path_factory, scheme, shape, suffix, data):
    options = {
        "axis": data.draw(st.integers(-max(len(shape), 1), -1)),
        "transform": data.draw(st.sampled_from([None, "hadamard", nf.Hadamard(5)])),
    }
    q = nf.quantize(awkward(shape), scheme, **options)
    with contextlib.suppress(nf.InvalidValueError):  # not every layout and view exists
        q = q.with_layout(data.draw(st.sampled_from(["plain", "cublas", "aiter", "aiter_scales"])))
        q = q.T if data.draw(st.booleans()) else q
    back = round_trip(tmp_path_factory.mktemp("q") / f"q.{suffix}", q)
    assert_same_bits(back, q)
    assert (back.nbytes, back.elements.transposed) == (q.nbytes, q.elements.transposed)


def test_views_and_tiled_parts(path):
    q = nf.quantize(X, "nvfp4")
    for value in (q[1:5:2, 16:48], nf.quantize(X, "fp8_group").T, q.with_layout("cublas").scales):
        assert_same_bits(round_trip(path, value), value)


def test_the_safetensors_package_loads_every_tensor(path):
    nf.save(path, version_1.tensors())
    stored = safetensors.torch.load_file(path)
    assert stored["even/float8_e5m2"].dtype == torch.float8_e5m2
    assert stored["rows/fp8_block.scales"].dtype == torch.float32
    assert stored["even/float4_e2m1fn"].dtype == torch.float4_e2m1fn_x2
    assert stored["even/float4_e2m1fn"].view(torch.uint8)[0, :2].tolist() == [0x70, 0x5E]
    assert stored["even/float6_e2m3fn"].shape == (2, 96)
    assert "rows/fp8_block" not in stored  # where elements could be taken for values


def test_a_reader_without_the_description_is_not_misled_by_a_transposed_array(path):
    array = nf.cast(np.arange(4.0).reshape(2, 2), "e4m3fn").T
    nf.save(path, {"x": array})
    assert safetensors.torch.load_file(path)["x"].float().tolist() == [[0, 2], [1, 3]]


def test_sub_byte_types_are_packed_whatever_they_came_as(path):
    for dtype, n_bytes in ((ml_dtypes.float4_e2m1fn, 512), (ml_dtypes.float6_e3m2fn, 768)):
        assert round_trip(path, np.ones((4, 256), dtype)).nbytes == n_bytes
        assert [len(tensor["data"]) for _, tensor in safetensors.deserialize(path.read_bytes())] == [n_bytes]


def test_narrow_tensors_of_an_ordinary_file(path):
    pairs = torch.tensor([[0x21, 0x73]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"fp4": pairs, "fp8": torch.tensor([1.5]).to(torch.float8_e4m3fn)}, path)
    tensors = nf.load(path)
    assert tensors.dialect == "plain"
    assert [nf.dequantize(tensors[name]).tolist() for name in tensors] == [[[0.5, 1, 1.5, 6]], [1.5]]


@pytest.mark.parametrize(("framework", "kind"), [("numpy", np.ndarray), ("torch", torch.Tensor), ("jax", jax.Array)])
def test_from_and_to_every_framework(path, framework, kind):
    x = torch.tensor(X).clamp(-9, 9)
    saved = {"q": nf.quantize(x, "nvfp4"), "a": jnp.ones(3, jnp.float8_e5m2), "t": x.bfloat16().T, "s": np.int32(3)}
    nf.save(path, saved | {"conjugate": torch.tensor([1j]).conj(), "swapped": np.array([1.5], ">f4")})
    tensors = nf.load(path, framework=framework)
    for value in (nf.dequantize(tensors["q"]), tensors["q"].tensor_scale, tensors["a"].codes(), tensors["t"]):
        assert isinstance(value, kind)
    assert_same_bits(tensors["q"], saved["q"])
    assert_same_values(tensors["t"], saved["t"])
    assert [tensors[name].tolist() for name in ("s", "conjugate", "swapped")] == [3, [-1j], [1.5]]


def test_loading_maps_the_file_and_a_write_never_reaches_it(path):
    nf.save(path, {"q": nf.quantize(X, "mxfp6"), "x": X})
    before, tensors = path.read_bytes(), nf.load(path, framework="torch")
    mapped = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
    begin, end = (int(address, 16) for address in mapped[0].split("-"))
    assert all(begin <= t.data_ptr() < end for t in (tensors["x"], tensors["q"].elements.data))
    tensors["x"].zero_()
    assert path.read_bytes() == before
    assert not nf.load(path)["x"].flags.writeable


def test_saving_onto_the_file_that_was_loaded(path):
    q = nf.quantize(X, "nvfp4")
    nf.save(path, {"q": q, "x": X}, metadata={"step": "1"})
    path.chmod(0o640)
    old = nf.load(path)
    nf.save(path, {"first": np.ones(999), **old}, metadata=old.metadata)
    for tensors in (old, nf.load(path)):
        assert_same_bits(tensors["q"], q)
        assert tensors.metadata == {"step": "1"}
    assert path.stat().st_mode & 0o777 == 0o640 and os.listdir(path.parent) == [path.name]  # noqa: PTH208


def test_a_failed_save_changes_nothing(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    nf.save(path, {"x": X})
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(nf.CheckpointError, match=r"a\.safetensors: No space left"):
        nf.save(path, {"y": X})
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == {path: before}


def test_names_that_look_like_parts(path):
    q = nf.quantize(X, "mxfp4")
    nf.save(path, {"w": q, "w.scales": X, "w.elements": q.T, "": X, "w.scales_": X[0]})
    tensors = nf.load(path)
    assert set(tensors) == {"w", "w.scales", "w.elements", "", "w.scales_"}
    assert_same_bits(tensors["w"], q)
    assert_same_bits(tensors["w.elements"], q.T)
    assert_same_values(tensors["w.scales"], X)


@pytest.mark.parametrize(
    ("name", "tensors", "options", "message"),
    [
        ("a.npz", {}, {}, "names no container"),
        ("missing/a.safetensors", {}, {}, "could not write.*No such file"),
        ("a.safetensors", [X], {}, "pass a mapping"),
        ("a.safetensors", {1: X}, {}, "the name 1 is not text"),
        ("a.safetensors", {"\ud800": X}, {}, "is not text"),
        ("a.safetensors", {"__metadata__": X}, {}, "rename that tensor"),
        ("a.safetensors", {"x": 1}, {}, "'x' is a int"),
        ("a.safetensors", {"x": {"y": X}}, {}, "'x'.*dict is not an array"),
        ("a.safetensors", {"x": np.array(["a"])}, {}, "'x' is <U1"),
        ("a.safetensors", {}, {"metadata": {"a": 1}}, "strings to strings"),
        ("a.safetensors", {}, {"metadata": {"narrowfloat": ""}}, "choose another"),
    ],
)
def test_what_cannot_be_saved(tmp_path, name, tensors, options, message):
    with pytest.raises(nf.Error, match=message):
        nf.save(tmp_path / name, tensors, **options)
    assert not list(tmp_path.iterdir())


def test_a_newer_major_version_is_refused_with_both_numbers(path):
    nf.save(path, {"x": X})
    rewrite(path, lambda description, _: description.update(version="2.3"))
    with pytest.raises(nf.CheckpointError, match=r"a\.safetensors is in version 2\.3 .* reads 1\.\d+; upgrade"):
        nf.load(path)


def test_a_newer_minor_version_opens_and_only_what_is_new_is_refused(path):
    def grow(description, tensors):
        description |= {"version": "1.99", "new": 1}
        description["tensors"]["old"]["comment"] = description["tensors"]["old"]["scales"]["comment"] = "new"
        description["tensors"]["old"]["parts"]["histogram"] = "old.histogram"
        tensors["old.histogram"] = torch.ones(3)
        description["tensors"]["new"]["layout"] = "future"

    q = nf.quantize(X, "mxfp4")
    nf.save(path, {"old": q, "new": q})
    rewrite(path, grow)
    tensors = nf.load(path)
    assert list(tensors) == ["new", "old"] and "new" in tensors
    assert_same_bits(tensors["old"], q)
    with pytest.raises(nf.CheckpointError, match=r"'new' is in version 1\.99.*unknown layout 'future'"):
        tensors["new"]


FAULTS = {
    "format version 1,": lambda d, t: d.update(version=1),
    "object named 'tensors'": lambda d, t: d.update(tensors=[]),
    "missing its part 'q.scales'": lambda d, t: t.pop("q.scales"),
    "needs a tensor_scale": lambda d, t: d["tensors"]["q"].pop("tensor_scale"),
    "scales should fill the shape": lambda d, t: t.update({"q.scales": t["q.scales"][1:].clone()}),
    "stored as float8_e5m2": lambda d, t: t.update({"q.scales": t["q.scales"].view(torch.float8_e5m2)}),
    "unknown scheme": lambda d, t: d["tensors"]["q"].update(scheme="mxfp5"),
    "along axis -2 has scales of shape": lambda d, t: d["tensors"]["q"].update(axis=-2),
    "a part of both": lambda d, t: d["tensors"].update(twin=d["tensors"]["q"]),
    "two tensors named 'q'": lambda d, t: t.update(q=torch.ones(1)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_description_that_does_not_fit_is_refused_on_opening(path, message):
    nf.save(path, {"q": nf.quantize(X, "nvfp4")})
    rewrite(path, FAULTS[message])
    with pytest.raises(nf.CheckpointError, match=rf"a\.safetensors.*{message}"):
        nf.load(path)


JSON = st.recursive(
    st.sampled_from([None, True, False, 0, 1, -1, -2, 16, 2**62, 2**70, 1.5, "", "array", "cublas", "cublas_scales"])
    | st.sampled_from(["float32", "float64", "float6_e2m3fn", "q.scales", "fp8_row", "e5m2/0x1/e5m2", "hadamard"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "seed", "dtype"]), inner),
    max_leaves=4,
)
KEYS = ["kind", "scheme", "axis", "layout", "transform", "elements", "scales", "tensor_scale", "parts", "dtype"]
KEYS += ["shape", "packed", "transposed", "tiling", "repeat"]


@settings(SEEDED, max_examples=600)
@given(st.sampled_from([None, "elements", "scales", "tensor_scale", "parts"]), st.sampled_from(KEYS), JSON)
def test_any_description_is_refused_or_decodes(tmp_path_factory, part, key, value):
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    nf.save(path, {"q": nf.quantize(X, "nvfp4", layout="cublas")})
    rewrite(path, lambda d, _: d["tensors"]["q"].get(part, d["tensors"]["q"]).update({key: value}))
    try:
        tensors = nf.load(path)
    except nf.CheckpointError as error:
        assert path.name in str(error)
    else:
        assert nf.dequantize(tensors["q"]).size in (X.size, X.size - len(X))


@settings(SEEDED, max_examples=300)
@given(st.integers(0, 30_000), st.integers(0, 255), st.booleans())
def test_any_damage_is_refused_or_reads(tmp_path_factory, position, byte, truncate):
    path = tmp_path_factory.mktemp("damaged") / "a.safetensors"
    shutil.copyfile(Path(__file__).parent / "releases" / "data" / "version-1.safetensors", path)
    with path.open("r+b") as file:
        file.truncate(position) if truncate else os.pwrite(file.fileno(), bytes([byte]), position)
    try:
        tensors = nf.load(path)
    except nf.CheckpointError as error:
        assert path.name in str(error)
    else:
        assert not truncate and all(tensors[name].shape == entry.shape for name, entry in tensors.entries.items())


@pytest.mark.gpu
def test_from_and_to_a_gpu(path):
    q = nf.quantize(torch.tensor(X, device="cuda"), "nvfp4")
    nf.save(path, {"q": q, "x": torch.tensor(X, device="cuda").bfloat16().T, "a": q.elements.T})
    for framework, kind in (("numpy", torch.Tensor), ("torch", torch.Tensor), ("jax", jax.Array)):
        tensors = nf.load(path, framework=framework, device="cuda")
        assert tensors["q"].device == tensors["a"].device == "cuda:0"
        assert isinstance(tensors["x"], kind) and isinstance(nf.dequantize(tensors["q"]), kind)
        assert_same_bits(tensors["q"], q)
        assert_same_values(tensors["x"], X.astype(ml_dtypes.bfloat16).T)


@pytest.mark.parametrize("dialect", [None, "plain"])
def test_saving_what_was_loaded_keeps_the_metadata(tmp_path, dialect):
    path, weight = tmp_path / "a.safetensors", nf.quantize(np.ones((4, 32), np.float32), "mxfp4")
    nf.save(path, {"weight": weight}, metadata={"author": "me"})
    nf.save(path, nf.load(path, dialect=dialect))
    assert nf.load(path).metadata == {"author": "me"} and nf.load(path)["weight"].scheme == nf.mxfp4
    nf.save(path, nf.load(path), metadata={})
    assert nf.load(path).metadata == {}


def test_a_path_may_start_at_home_and_be_in_capitals(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    nf.save("~/A.SAFETENSORS", {"x": np.ones(2, np.float32)})
    assert list(nf.load("~/A.SAFETENSORS")) == list(nf.load("~")) == ["x"]
    assert (tmp_path / "A.SAFETENSORS").exists()
