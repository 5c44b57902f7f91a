"""Reads the gguf dialect."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from narrowfloat.checkpoints.containers import gguf as container
from narrowfloat.checkpoints.containers.gguf import LazyArray, Value
from narrowfloat.checkpoints.dialects.gguf import rope, tensors
from narrowfloat.checkpoints.dialects.gguf.model import Model
from narrowfloat.checkpoints.dialects.gguf.names import EMBEDDING, Layout
from narrowfloat.checkpoints.dialects.gguf.spec import CONFIG, Unsupported
from narrowfloat.checkpoints.dialects.interface import Reading
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.sources.opening import AS_STORED, Source
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError

# Fields in these namespaces, and in the architecture's own, do not change what a stored tensor stands for.
_KNOWN_NAMESPACES = ("general", "tokenizer", "split", "quantize", "narrowfloat")
_TRANSFORM = re.compile(r"hadamard|rotation|permutation", re.IGNORECASE)
_NOT_MODELS = {
    "adapter": ("a LoRA adapter, not a model", "merge it into its base model with llama-export-lora"),
    "controlvector": ("a control vector, not a model", "pass the model that it steers"),
    "imatrix": ("an importance matrix, not a model", "pass the model that it was measured on"),
}


def recognizes(source: Source) -> bool:
    return all(isinstance(file, container.File) for file in source.files.values())


def lacks(source: Source) -> str | None:
    return None


def read(source: Source) -> Reading:
    first = next(iter(source.files.values()))
    if not isinstance(first, container.File):
        raise CheckpointError(f"{source.path} is not a GGUF file", "name another dialect, or none")
    for file in source.files.values():
        if isinstance(file, container.File):
            _check_fields(source, file.fields)
    layout = Layout.from_fields(first.fields)
    entries = tensors.entries(source, layout)

    config = None
    if CONFIG in first.metadata:
        config = jsonfile.parse_object(first.metadata[CONFIG].encode(), f"{source.path}: {CONFIG}")
    caveats = []
    if layout:
        try:
            config = _config(layout, first.fields, entries, config)
            entries = {name: entry for name, entry in entries.items() if name not in rope.TENSORS}
        except Unsupported as reason:
            config, caveats = None, [f"No config could be made for this model, so supply the original's: {reason}."]
    elif config is None and (architecture := first.metadata.get("general.architecture", "unknown")) != "unknown":
        caveats = [f"The tensors keep the names and the arrangement of llama.cpp's {architecture!r}, without a config."]
    markers = source.tensors.keys() - {part for entry in entries.values() for part in entry.parts}
    embedded_files = partial(_tokenizer_files, source.path, first.fields)
    return Reading(entries, markers, config=config, caveats=partial(tuple, caveats), embedded_files=embedded_files)


def _tokenizer_files(path: Path, fields: Mapping[str, Value]) -> dict[str, bytes]:
    from narrowfloat.checkpoints.dialects.gguf.tokenizer_files import files  # imports the gguf package

    return files(path, fields)


def _check_fields(source: Source, fields: Mapping[str, Value]) -> None:
    """Refuses a file whose fields say that its tensors are not simply a model's weights."""
    architecture = str(fields.get("general.architecture"))
    kind = "adapter" if "adapter.type" in fields else str(fields.get("general.type"))
    if found := _NOT_MODELS.get(kind) or _NOT_MODELS.get(architecture):
        raise CheckpointError(f"{source.path} is {found[0]}", f"{found[1]}, or {AS_STORED}")
    remedy = f"start from the original model, or {AS_STORED}"
    weights = {name for name in source.tensors if name.endswith(".weight")}
    for key, value in fields.items():
        if key.partition(".")[0] in (*_KNOWN_NAMESPACES, architecture):
            continue
        if _TRANSFORM.search(key):
            raise CheckpointError(
                f"{source.path} has the field {key}, so its weights are right only after a transform that we do not "
                f"apply",
                remedy,
            )
        # A field that singles out a weight, as comfy.gguf.orig_shape.<name> does, is there to say how to read it.
        mentioned = value.tolist("replace") if isinstance(value, LazyArray) and value.holds_strings else []
        mentioned += [key[dot.end() :] for dot in re.finditer(r"\.", key[:256])]
        if named := weights.intersection(mentioned):
            raise CheckpointError(
                f"{source.path} has the field {key}, which is not understood and may change what {min(named)!r} "
                f"stands for",
                remedy,
            )


def _config(
    layout: Layout, fields: Mapping[str, Value], entries: Mapping[str, Entry], original: dict[str, Any] | None
) -> dict[str, Any]:
    """Returns the `original` config if the fields still agree with it, and otherwise builds one from them."""
    if name := next((name for name in rope.TENSORS if name in entries and entries[name].dtype != "float32"), None):
        raise Unsupported(f"its {name} are {entries[name].dtype}")
    factors, family = {name: entries[name].read() for name in rope.TENSORS if name in entries}, layout.family
    with suppress(Unsupported):
        model = Model.from_config(original or {})
        stored = {key: value for key, value in fields.items() if key.startswith(f"{family.architecture}.")}
        if original and model.fields() == stored and model.has_factors(factors):
            return original
    if unknown := next((name for name in entries if name not in factors and not layout.places(name)), None):
        raise Unsupported(f"transformers has no place for {unknown!r}")
    if not ((embedding := entries.get(EMBEDDING)) and embedding.shape):
        raise Unsupported("it has no embedding")
    config = Model.from_fields(family, fields, embedding.shape[0], factors).config(entries)
    if embedding.chunks:  # otherwise the float32 norms would decide the model's dtype
        config["dtype"] = "bfloat16"
    numbers = {key: fields.get(f"tokenizer.ggml.{key}") for key in ("bos_token_id", "eos_token_id")}
    return config | {key: int(number) for key, number in numbers.items() if isinstance(number, np.integer)}
