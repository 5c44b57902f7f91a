"""Stands in for CUDA graphs on a CPU: it records torch's operations and repeats them on the same memory.

As with a real graph, no Python code of the model runs in a replay, and reading a value during the capture is an error.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from narrowfloat.torch.decoding.graphs import capture

aten = torch.ops.aten
READING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount, aten._unique2}


def refuse(*_):
    raise RuntimeError("a value was read during the capture")


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        has_mask = function is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in arguments[1])
        if function.overloadpacket in READING or has_mask:
            refuse()
        result = function(*arguments, **keywords or {})
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            self.operations.append((function, arguments, keywords or {}, result))
        return result


class Recorder:
    def capture(self, function, generator):
        with (
            mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
            mock.patch.object(torch.Tensor, "tolist", refuse),
            Recording() as recording,
        ):
            function()
        replays = []

        def replay():
            for operation, arguments, keywords, result in recording.operations if replays else ():
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **keywords)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)
            replays.append(None)  # recording has already done the first replay's work

        return replay


@contextmanager
def emulated_graphs():
    def fetch_later(tensor):
        copy = tensor.clone()
        return lambda: copy

    recorder_on = lambda _: nullcontext(Recorder())  # noqa: E731
    with mock.patch.multiple(capture, check_device=lambda _: None, recorder_on=recorder_on, fetch_later=fetch_later):
        yield
