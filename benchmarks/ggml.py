"""ggml by ctypes, in the libraries that `pip install llama-cpp-python` builds for this processor."""

import ctypes
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

PACKAGE = importlib.util.find_spec("llama_cpp")  # None if it is not installed


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    """`ggml_cplan`, with room for the fields that we leave alone."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("rest", c_void_p * 30))


_SIGNATURES = {  # the result, then the arguments
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "get_data": (c_void_p, c_void_p),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_plan": (_Plan, c_void_p, c_int, c_void_p),
    "graph_compute": (c_int, c_void_p, c_void_p),
}


@cache
def _function(name: str) -> Any:
    library = ctypes.CDLL(str(next(Path(PACKAGE.origin).parent.glob("lib/libggml-cpu.*"))))
    function = getattr(library, f"ggml_{name}")
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function


def kind_of(scheme: str) -> gguf.GGMLQuantizationType:
    return gguf.GGMLQuantizationType[scheme.upper()]


def empty_blocks(shape: tuple[int, ...], scheme: str) -> Any:
    return np.empty(gguf.quant_shape_to_byte_shape(shape, kind_of(scheme)), np.uint8)


def quantize(x: Any, scheme: str, out: Any) -> None:
    """On the calling thread, without the GIL. ggml takes only float32, so widening is part of its job."""
    values = x.astype(np.float32, copy=False)
    _function("quantize_chunk")(kind_of(scheme), values.ctypes.data, out.ctypes.data, 0, *values.shape, None)


@contextmanager
def linear(x: Any, blocks: Any, scheme: str, n_threads: int) -> Iterator[Callable[[], Any]]:
    """A call of `ggml_mul_mat` for `x @ w.T`. Its graph, work buffer and result are made beforehand."""
    (m, k), n = x.shape, len(blocks)
    memory = np.empty(blocks.nbytes + 4 * m * (n + k) + (4 << 20), np.uint8)  # NumPy's, to get huge pages as we do
    context = _function("init")(_InitParams(memory.nbytes - 64, memory.ctypes.data + -memory.ctypes.data % 64, False))

    def tensor(kind: int, data: Any) -> int:
        made = _function("new_tensor_2d")(context, kind, k, len(data))
        ctypes.memmove(_function("get_data")(made), data.ctypes.data, data.nbytes)
        return made

    operands = tensor(kind_of(scheme), blocks), tensor(gguf.GGMLQuantizationType.F32, x.astype(np.float32))
    product, graph = _function("mul_mat")(context, *operands), _function("new_graph")(context)
    _function("build_forward_expand")(graph, product)
    plan = _function("graph_plan")(graph, n_threads, None)
    work = np.empty(plan.work_size, np.uint8)
    plan.work_data = work.ctypes.data
    result = np.ndarray((m, n), np.float32, memory, _function("get_data")(product) - memory.ctypes.data)

    def call() -> Any:
        assert _function("graph_compute")(graph, ctypes.byref(plan)) == 0
        return result

    try:
        yield call
    finally:
        _function("free")(context)
