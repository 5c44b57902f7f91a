import contextlib
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

pytest.register_assert_rewrite("support")

from support import Backend  # noqa: E402

from narrowfloat.backends import cpu  # noqa: E402

FAST_BACKENDS = [f"cpu-{target}" for target in cpu.targets()] + [pytest.param("gpu", marks=pytest.mark.triton)]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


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
