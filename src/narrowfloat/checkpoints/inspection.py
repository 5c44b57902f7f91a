"""Summarizes a checkpoint from its headers."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowfloat.checkpoints.containers.gguf import BlockSpec
from narrowfloat.checkpoints.containers.interface import TensorSpec
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.entries import Entry, dtype_name
from narrowfloat.checkpoints.loading import interpret
from narrowfloat.checkpoints.sources.opening import open_source
from narrowfloat.errors import CheckpointError, check_choice


def inspect_checkpoint(source: str | os.PathLike[str], *, dialect: str | None = None) -> dict[str, Any]:
    """Returns the summary of a checkpoint that `narrowfloat inspect --json` prints.

    Unlike `load`, it downloads only headers and accepts a single shard of a sharded model.

    Args:
        source: A file, a model's folder or a Hugging Face Hub id.
        dialect: The dialect to read, instead of detecting it. "plain" lists the tensors as they are stored.
    """
    if dialect is not None:
        dialect = check_choice("inspect", "dialect", dialect, [*DIALECTS, "plain"])
    opened, notes = replace(open_source(source, headers_only=True), path=Path(source)), []
    try:
        checkpoint, is_understood = interpret(opened, dialect), True
    except CheckpointError as error:
        if dialect or DIALECTS["narrowfloat"].reader.recognizes(opened):
            raise
        checkpoint, is_understood = interpret(opened, "plain"), False
        notes.append(f"The tensors are listed as they are stored, because {error}")
    if opened.adapter:
        notes.append("These are the base model's tensors. A PEFT adapter lies beside them.")
    entries, files = dict(checkpoint.entries), opened.files.values()
    for name, tensor in opened.tensors.items():
        if checkpoint.dialect == "plain" and isinstance(tensor.spec, BlockSpec):
            entries[name] = replace(entries[name], dtype=tensor.spec.type.name, shape=tensor.spec.values_shape)
    n_values, n_bytes = (sum(getattr(entry, key) for entry in entries.values()) for key in ("size", "nbytes"))
    return {
        "path": source if isinstance(source, str) and "://" in source else str(opened.path),
        "files": [path.name for path in opened.files],
        "dialect": checkpoint.dialect if is_understood else None,
        "metadata": checkpoint.metadata,
        "tensors": [_tensor(name, entry) for name, entry in entries.items()],
        "inputs": [row for file in files for row in _declared(file.inputs)],
        "external": [row for file in files for row in _declared(file.external)],
        "totals": {"tensors": len(entries), **sizes(n_values, n_bytes)},
        "notes": notes,
    }


def sizes(n_values: int, n_bytes: int) -> dict[str, Any]:
    return {"values": n_values, "bytes": n_bytes, "bits_per_value": 8 * n_bytes / n_values if n_values else None}


def _tensor(name: str, entry: Entry) -> dict[str, Any]:
    return {
        "name": name,
        "dtype": entry.dtype,
        "shape": list(entry.shape),
        "scheme": entry.scheme and entry.scheme.name,
        "axis": entry.scheme and entry.axis,
        "layout": entry.scheme and entry.layout,
        **sizes(entry.size, entry.nbytes),
        "parts": list(entry.parts),
    }


def _declared(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [{"name": name, "dtype": dtype_name(spec), "shape": list(spec.shape)} for name, spec in specs.items()]
