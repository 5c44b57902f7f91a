"""Without an optional package, a feature says what to install, and no other feature minds."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import small_checkpoints
from environments import PROJECT, ROOT, run

import narrowfloat as nf
from narrowfloat.errors import require

EXTRAS = PROJECT["optional-dependencies"]
# What each must tell the user to install.
NEEDS = {
    "import narrowfloat.torch": "torch",
    "import narrowfloat.triton": "narrowfloat[gpu]",
    "q.to_torch()": "torch",
    "a.to_torch()": "torch",
    "q.to_jax()": "jax",
    "a.to_jax()": "jax",
    "q.to_torchao()": "torchao",
    "q.to('cuda')": "narrowfloat[gpu]",
    "nf.from_dlpack(OnAGpu())": "narrowfloat[gpu]",
    "a.__dlpack__(dl_device=(2, 0))": "narrowfloat[gpu]",
    "nf.hardware('cuda')": "narrowfloat[gpu]",
    "nf.backends.load('gpu')": "narrowfloat[gpu]",
    "nf.load('q.safetensors', framework='torch')": "torch",
    "nf.load('q.safetensors', framework='jax')": "jax",
    "nf.load('q.safetensors', device='cuda')": "narrowfloat[gpu]",
    "nf.save('q.ptd', {'q': q})": "flatbuffers",
    "narrowfloat inspect file.ptd": "flatbuffers",
    "narrowfloat inspect file.pte": "flatbuffers",
    "narrowfloat generate model Hello": "narrowfloat[models]",
    "narrowfloat compare model model --text text": "narrowfloat[models]",
    "narrowfloat compare model model --plot chart.png": "matplotlib",
    "narrowfloat quantize model --scheme nvfp4 -o gpu --device cuda": "narrowfloat[gpu]",
}
NEED_NOTHING = [
    "import narrowfloat.testing; narrowfloat.testing.assert_close(q, x)",
    "nf.register_pytrees(); nf.hardware(); nf.backends_available()",
    "nf.dequantize(nf.load('fp4.gguf')['w'])",
    "narrowfloat inspect q8.gguf",
    "narrowfloat info",
    "narrowfloat compare model model",
]


def write_gguf(path, type_name):
    writer, type_ = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[type_name]
    writer.add_tensor("w", np.zeros((1, gguf.GGML_QUANT_SIZES[type_][1]), np.uint8), raw_dtype=type_)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extras")
    small_checkpoints.write(folder / "model")
    nf.save(folder / "file.ptd", {"x": np.ones(2, np.float32)})
    (folder / "file.pte").write_bytes(bytes(4) + b"ET12" + bytes(120))
    write_gguf(folder / "q8.gguf", "Q8_0")
    write_gguf(folder / "fp4.gguf", "MXFP4")
    program = Path(__file__).with_name("without_extras.py")
    return json.loads(run(sys.executable, program, *NEEDS, *NEED_NOTHING, folder=folder).stdout)


def test_each_feature_says_in_one_line_what_to_install(outcomes):
    found = {feature: re.fullmatch(r".*`pip install '?(.*?)'?`.*\n?", outcomes[feature]) for feature in NEEDS}
    assert {feature: match[1] if match else outcomes[feature] for feature, match in found.items()} == NEEDS
    assert set(re.findall(r"\[(\w+)\]", " ".join(NEEDS.values()))) <= set(EXTRAS)


def test_other_features_need_nothing(outcomes):
    assert [outcomes[feature] for feature in NEED_NOTHING] == [""] * len(NEED_NOTHING)


@pytest.mark.parametrize(
    ("function", "n_arguments", "package", "extra"),
    [
        ("add_lora", 1, "peft", "lora"),
        ("merge_lora", 1, "peft", "lora"),
        ("from_pretrained", 1, "transformers", "models"),
        ("load_tokenizer", 1, "transformers", "models"),
        ("generate_text", 3, "transformers", "models"),
    ],
)
def test_with_torch_alone(function, n_arguments, package, extra, monkeypatch):
    import narrowfloat.torch as nft

    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(nf.UnavailableError, match=rf"{function} needs {package}; .*'narrowfloat\[{extra}\]'"):
        getattr(nft, function)(*["anything"] * n_arguments)


def test_the_manual_lists_the_extras():
    listed = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/installing.md").read_text())
    assert {*listed, "test"} == set(EXTRAS)


def test_a_missing_package_is_an_import_error_too():
    with pytest.raises(ImportError, match="flying needs no_such_wings; install it with `pip install no_such_wings`"):
        require("no_such_wings.left", "flying")


def test_a_broken_package_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "broken_wings.py").write_text("import no_such_feathers")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(nf.UnavailableError, match=r"installed but does not load \(No module named 'no_such_feathers'"):
        require("broken_wings", "flying")


@pytest.mark.parametrize(("package", "extra"), [("transformers", "models"), ("triton", "gpu")])
def test_a_release_older_than_the_extra_allows_is_refused(package, extra, monkeypatch):
    major, minor = map(int, re.search(rf"{package}>=(\d+)\.(\d+)", " ".join(EXTRAS[extra])).groups())
    monkeypatch.setitem(sys.modules, package, module := SimpleNamespace(__version__=f"{major}.{minor}.0.dev0"))
    assert require(package, "flying", extra) is module
    module.__version__ = f"{major}.{minor - 1}.9"
    with pytest.raises(nf.UnavailableError, match=f"needs {package} {major}.{minor} or later, not {major}.*upgrade"):
        require(package, "flying", extra)
