"""What saving any library's model needs: checked options, and a checkpoint's entries for torch tensors."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.errors import CheckpointError, InvalidTypeError, InvalidValueError
from narrowfloat.formats.schemes import Scheme


def check_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"save_pretrained: {folder} is a file", "name a folder")
    if any(each.name == "snapshots" and each.parent.name.startswith("models--") for each in folder.resolve().parents):
        raise CheckpointError(f"save_pretrained: {folder} is in the hub's cache, which others share", "choose another")
    return folder


def refuse_options(options: dict[str, Any]) -> None:
    """Refuses the options of a library's own `save_pretrained` that would have changed what it writes."""
    if unknown := [key for key, value in options.items() if value and key not in ("safe_serialization", "token")]:
        raise InvalidTypeError(f"save_pretrained: {unknown[0]} is not supported for packed weights", "drop it")


def parse_shard_size(size: int | str, to_bytes: Callable[[int | str], int]) -> int:
    """Takes the library's own parser, so that a size means the same as for an unpacked model."""
    try:
        return to_bytes(int(size) if isinstance(size, float) else size)
    except ValueError:
        raise InvalidValueError(
            f"save_pretrained: max_shard_size is {size!r}", "pass a number of bytes, or a size such as '5GB'"
        ) from None


def plain_entry(name: str, tensor: Tensor) -> Entry:
    def read() -> Any:
        return frameworks.as_numpy(tensor.cpu())

    return Entry(frameworks.dtype_name(tensor), tuple(tensor.shape), (name,), tensor.nbytes, read)


def packed_entry(value: Quantized, activations: Scheme | None, global_scale: GlobalScale | None) -> Entry:
    """Returns a packed weight's entry. An unchanged tensor scale keeps its stored convention, to avoid rounding."""
    t, scheme = value.tensor_scale, value.scheme
    spans_each = scheme.block == (None, None) and value.ndim > 2 and value.scales.shape[0] > 1
    entry = Entry(
        scheme.element.name,
        value.shape,
        (),
        value.nbytes,
        lambda: value.to("cpu").to_numpy(),
        scheme,
        value.axis,
        per_matrix=spans_each or (t is not None and t.ndim > 0),
        activations=activations,
    )
    if t is None:
        return entry
    current = np.array(t.tolist(), np.float32)
    if not (global_scale and np.array_equal(global_scale.to("multiplier").ravel(), current.ravel())):
        global_scale = GlobalScale(current)
    return replace(entry, factor=partial(replace, global_scale), form=global_scale.convention)
