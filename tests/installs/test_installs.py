"""The package as a user gets it: built, installed far from the checkout, and run as the README says.

Three builds cover three sources, three Pythons and two compilers. The git URL installs the last commit.
"""

import hashlib
import os
import re
import shlex
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path, PurePosixPath

import pytest
from environments import PROJECT, PYPROJECT, ROOT, Environment, compiling_with, run

pytestmark = pytest.mark.skipif(not os.environ.get("NARROWFLOAT_TEST_INSTALLS"), reason="slow; run make test-installs")

README = (ROOT / "README.md").read_text()
SHELL = re.search(r"(?s)```sh\n(.*?)```", README)[1]
COMMANDS = [line for line in SHELL.splitlines() if line.startswith("narrowfloat ") and "# needs" not in line]
EXAMPLE = re.search(r"(?s)```python\n(.*?)```", README)[1]
NAME = f"narrowfloat-{PROJECT['version']}"
OLDEST = [each.replace(">=", "==") for each in PROJECT["dependencies"]]
WHEEL_TESTS = PYPROJECT["tool"]["cibuildwheel"]


def tracked(*paths):
    """What git tracks, or would."""
    return set(
        run("git", "ls-files", "--cached", "--others", "--exclude-standard", *paths, folder=ROOT).stdout.splitlines()
    )


def weights_in(folder):
    paths = [path for path in folder.glob("out*/*") if path.suffix in (".safetensors", ".gguf")]
    return {path.relative_to(folder): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    builder = Environment.create(tmp_path_factory.mktemp("build"), "3.11")
    builder.install("build")
    builder.run("python", "-m", "build", "--outdir", "dist", ROOT, **compiling_with("g++"))
    return {kind: next(builder.folder.glob(f"dist/*.{end}")) for kind, end in (("wheel", "whl"), ("sdist", "tar.gz"))}


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory):
    """What the README's commands write in the environment that all the other tests check."""
    folder = tmp_path_factory.mktemp("expected")
    for command in COMMANDS:
        run(sys.executable, "-m", *shlex.split(command, comments=True), folder=folder)
    weights = weights_in(folder)
    assert {path.suffix for path in weights} == {".safetensors", ".gguf"}
    return weights


@pytest.fixture(scope="module", params=["wheel-3.11-gcc", "oldest-3.11-gcc", "git-3.12-gcc", "sdist-3.13-clang"])
def installed(request, dist, tmp_path_factory):
    source, version, compiler = request.param.split("-")
    environment = Environment.create(tmp_path_factory.mktemp(source), version)
    sources = {"wheel": [dist["wheel"]], "oldest": [dist["wheel"], *OLDEST], "sdist": [dist["sdist"]]}
    compiling = compiling_with({"gcc": "g++", "clang": "clang++"}[compiler])
    environment.install(*sources.get(source, [f"git+{ROOT.as_uri()}"]), **compiling)
    yield environment
    shutil.rmtree(environment.folder)


def test_the_wheel_holds_the_package_and_nothing_else(dist):
    with zipfile.ZipFile(dist["wheel"]) as wheel:
        names = {re.sub(r"\.cpython-.*\.so$", ".so", name) for name in wheel.namelist() if not name.endswith("/")}
    metadata = ("METADATA", "WHEEL", "RECORD", "entry_points.txt", "licenses/LICENSE")
    assert names == {
        *(name.removeprefix("src/") for name in tracked("src")),
        *(f"{NAME}.dist-info/{name}" for name in metadata),
        "narrowfloat/arrays/_dlpack.so",
        "narrowfloat/backends/cpu/_native.so",
    }
    cuda_sources = {path.name for path in (ROOT / "src").rglob("*.cu*") if path.suffix in (".cu", ".cuh")}
    needed = {*cuda_sources, "sm90_wgmma_gemm.cu", "kernels.py", "py.typed", "_native.pyi", "_dlpack.pyi"}
    assert needed <= {PurePosixPath(name).name for name in names}


def test_the_sdist_holds_the_repository_and_nothing_else(dist):
    with tarfile.open(dist["sdist"]) as sdist:
        names = {member.name.removeprefix(f"{NAME}/") for member in sdist if member.isfile()}
    assert names == tracked() | {"PKG-INFO"}


def test_the_readme(installed, expected_weights):
    assert not re.search(r"(?m)^(torch|triton|jax)\b", installed.run("pip", "freeze").stdout)
    where = installed.run("python", "-c", "import narrowfloat; print(narrowfloat.__file__)").stdout
    assert Path(where).is_relative_to(installed.folder.resolve())
    for command in COMMANDS:
        result = installed.run("sh", "-c", command)
        assert result.stdout and "Warning" not in result.stderr, command
    assert weights_in(installed.folder) == expected_weights
    installed.run("python", "-W", "error", "-c", EXAMPLE)


def test_the_command_line(installed):
    assert installed.run("narrowfloat", "--version").stdout == f"narrowfloat {PROJECT['version']}\n"
    assert "nvfp4" in installed.run("narrowfloat", "info").stdout
    for command in ("quantize", "convert", "inspect", "compare", "generate", "info"):
        assert command in installed.run("narrowfloat", "--help").stdout
        assert "Usage:" in installed.run("narrowfloat", command, "--help").stdout
    assert "Missing" in installed.run("narrowfloat", "quantize", status=2).stderr
    assert "model.embed_tokens" in installed.run("narrowfloat", "inspect", shlex.split(COMMANDS[0])[2], "--json").stdout


def test_as_cibuildwheel_would(installed):
    installed.install(*WHEEL_TESTS["test-requires"])
    for source in WHEEL_TESTS["test-sources"]:
        copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
        copy(ROOT / source, installed.folder / source)
    installed.run("sh", "-c", WHEEL_TESTS["test-command"])


def test_the_readmes_extras(dist, tmp_path):
    """The install that an error asks for is enough, and so is the README's for stock transformers."""
    environment = Environment.create(tmp_path, "3.11")
    environment.install(dist["wheel"])
    environment.run("sh", "-c", COMMANDS[0])
    generate = ["narrowfloat", "generate", "out/", "What is the capital of France?", "--max-tokens", "16"]
    advice = re.search("`pip install (.*)`", environment.run(*generate, status=1).stderr)[1]
    torch = next(each for each in PROJECT["optional-dependencies"]["test"] if each.startswith("torch=="))
    environment.install(*shlex.split(advice), torch)
    assert "Paris" in environment.run(*generate).stdout
    environment.install("narrowfloat[transformers]")
    stock = "from transformers import pipeline; print(pipeline('text-generation', 'out/')(%r, %s))"
    answer = environment.run("python", "-c", stock % ("The capital of France is", "do_sample=False, max_new_tokens=8"))
    assert "Paris" in answer.stdout
    shutil.rmtree(tmp_path)
