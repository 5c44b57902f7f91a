"""Captures CUDA graphs, so that neither a failed capture nor many captures leave anything behind."""

import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch

from narrowfloat.errors import first_line
from narrowfloat.torch.decoding.declining import Declined

_capturing = threading.Lock()  # torch's default generator takes part in every capture, and can be in only one


def check_device(device: torch.device) -> None:
    if device.type != "cuda" or torch.version.hip:
        raise Declined(
            f"it is on {'an AMD GPU' if device.type == 'cuda' else device}, and CUDA graphs need an NVIDIA GPU"
        )
    if not (find_spec("cuda") and find_spec("cuda.bindings") and find_spec("triton")):
        raise Declined("the packages of narrowfloat[gpu] are not installed")


class _ConstantsOnTheDevice(torch.overrides.TorchFunctionMode):
    """`torch.tensor(0.0, device="cuda")` copies from the host, which a graph cannot do. transformers' masks use it."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.tensor and len(arguments) == 1 and isinstance(arguments[0], int | float):
            function, arguments = torch.full, ((), arguments[0])
        return function(*arguments, **keywords or {})


class Recorder:
    """A stream to capture on, and the memory pool of its graphs. Only its latest graph may be replayed.

    torch frees a dead graph's pool only when memory runs out, and gives each stream a cuBLAS workspace for good. So
    recorders are reused.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._graph: Any = None  # it keeps the pool alive

    def capture(self, function: Callable[[], None], generator: torch.Generator | None) -> Callable[[], None]:
        """Returns a function that repeats the work that `function` gives the device. None of it has run yet."""
        graph = torch.cuda.CUDAGraph()
        if generator is not None:
            graph.register_generator_state(generator)
        self._stream.wait_stream(torch.cuda.current_stream())
        with _capturing, _without_garbage_collection(), torch.cuda.stream(self._stream):
            graph.capture_begin(pool=self._graph and self._graph.pool(), capture_error_mode="thread_local")
            try:
                with _ConstantsOnTheDevice():
                    function()
            except BaseException as error:
                self._start_afresh()
                if isinstance(error, Exception) and not isinstance(error, Declined):
                    raise Declined(f"its step cannot be captured ({first_line(error)})") from error
                raise
            finally:
                graph.capture_end()
                self._graph = graph
        torch.cuda.current_stream().wait_stream(self._stream)
        replay: Callable[[], None] = graph.replay
        return replay

    def _start_afresh(self) -> None:
        """Replaces a failed capture by one that can end. Otherwise torch's allocator and generators stay in capture."""
        from cuda.bindings import driver

        status, graph = driver.cuStreamEndCapture(self._stream.cuda_stream)
        if not status:
            driver.cuGraphDestroy(graph)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        driver.cuStreamBeginCapture(self._stream.cuda_stream, mode)
        for _ in range(2):  # torch warns about an empty graph, and its first launch may report the old error
            with suppress(RuntimeError):
                torch.zeros(1, device=self._stream.device)


_idle: defaultdict[torch.device, list[Recorder]] = defaultdict(list)


@contextmanager
def recorder_on(device: torch.device) -> Iterator[Recorder]:
    """Makes `device` current and lends a recorder. It waits for the replays to finish before it takes that back."""
    with torch.cuda.device(device):
        try:
            recorder = _idle[device].pop()
        except IndexError:
            recorder = Recorder()
        try:
            yield recorder
        finally:
            torch.cuda.current_stream().synchronize()
            _idle[device].append(recorder)


def fetch_later(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Queues a copy to the host, and returns a function that waits for it."""
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def wait() -> torch.Tensor:
        done.synchronize()
        return copy

    return wait


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying another graph during a capture would end it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
