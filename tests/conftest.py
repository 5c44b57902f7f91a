import contextlib
import importlib.util
import os
import zlib
from collections import defaultdict

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    if importlib.util.find_spec("triton"):
        importlib.import_module("interpreter").speed_up()
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

pytest.register_assert_rewrite("support")

from support import Backend  # noqa: E402

from narrowfloat.backends import cpu  # noqa: E402

FAST_BACKENDS = [f"cpu-{target}" for target in cpu.targets()] + [pytest.param("gpu", marks=pytest.mark.triton)]
SAMPLED = ("test_backends_agree.py", "test_quantize_both.py", "test_gemm.py", "test_layouts.py")


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="interpret every case, and compile all for every target")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: takes about 13 GB of memory, and runs only with --all-cases")


def _sample(items):
    """Of each test's cases for Triton's interpreter, the same third each time, and at least four."""
    by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("triton"):
            by_test[item.path, item.originalname].append(item)
    ranked = (sorted(cases, key=lambda item: zlib.crc32(item.name.encode())) for cases in by_test.values())
    left_out = {item for cases in ranked for item in cases[max(4, len(cases) // 3) :] if item.path.name in SAMPLED}
    return [item for item in items if item not in left_out], list(left_out)


def pytest_collection_modifyitems(config, items):
    if not (HAS_GPU or config.getoption("all_cases")):
        items[:], left_out = _sample(items)
        config.hook.pytest_deselected(items=left_out)
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("large") and not config.getoption("all_cases"):
            item.add_marker(pytest.mark.skip(reason="needs --all-cases"))


def _use(name, monkeypatch):
    kind, _, target = name.partition("-")
    monkeypatch.setenv("NARROWFLOAT_BACKEND", kind)
    with cpu.use_target(target) if target else contextlib.nullcontext():
        yield Backend(kind, "cuda" if kind == "gpu" and HAS_GPU else "cpu")


@pytest.fixture(params=FAST_BACKENDS)
def fast(request, monkeypatch):
    """Each SIMD target of this machine, and Triton: on the GPU if there is one, else in its interpreter."""
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=["reference", *FAST_BACKENDS])
def backend(request, monkeypatch):
    yield from _use(request.param, monkeypatch)


@pytest.fixture
def reference(monkeypatch):
    yield from _use("reference", monkeypatch)


@pytest.fixture
def device():
    """Where a Triton kernel of a test's own runs."""
    return "cuda" if HAS_GPU else "cpu"
