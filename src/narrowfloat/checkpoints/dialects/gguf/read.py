"""Reads the gguf dialect."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers import gguf as container
from narrowfloat.checkpoints.containers.gguf import BlockSpec, LazyArray, Value
from narrowfloat.checkpoints.containers.interface import Tensor
from narrowfloat.checkpoints.dialects import parts
from narrowfloat.checkpoints.dialects.gguf import blocks, llama
from narrowfloat.checkpoints.dialects.gguf.llama import EMBEDDING, ROPE_FACTORS, Heads, Llama, Unsupported
from narrowfloat.checkpoints.dialects.gguf.spec import CONFIG, LARGEST_SCALE, TYPE_NAMES
from narrowfloat.checkpoints.dialects.interface import Reading
from narrowfloat.checkpoints.entries import Entry, plain_entry
from narrowfloat.checkpoints.sources.opening import AS_STORED, Source
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.schemes import Scheme, nvfp4

_SCHEMES = {kind: scheme for scheme, kind in TYPE_NAMES.items()}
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
    heads = llama.heads_in(first.fields)
    entries: dict[str, Entry] = {}
    for stored, tensor in source.tensors.items():
        module, _, suffix = stored.rpartition(".")
        name = (heads and llama.transformers_name(stored)) or stored
        owner = source.tensors.get(f"{module}.weight")
        if name in entries:
            raise CheckpointError(f"{source.path} has two tensors that stand for {name!r}")
        if isinstance(tensor.spec, BlockSpec):
            entries[name] = _weight_entry(source, stored, name, tensor.spec, heads)
        elif suffix == "scale" and (owner or name != stored):
            if not (owner and isinstance(owner.spec, BlockSpec) and owner.spec.type.name == "NVFP4"):
                raise CheckpointError(f"{source.path}: {stored!r} is the scale of no NVFP4 weight", AS_STORED)
        elif suffix == "input_scale":
            entries[name] = parts.scale_entry(source, stored)
        else:
            entries[name] = replace(plain_entry(stored, tensor), read=partial(_read_kept, tensor, name, heads))
        if heads and name in entries:
            heads.check(name, entries[name].shape)

    config = None
    if CONFIG in first.metadata:
        config = jsonfile.parse_object(first.metadata[CONFIG].encode(), f"{source.path}: {CONFIG}")
    caveats = []
    if heads:
        try:
            config = _llama_config(first.fields, entries, config)
        except Unsupported as reason:
            config, caveats = None, [f"No config could be made for this Llama, so supply the original's: {reason}."]
    elif config is None and (architecture := first.metadata.get("general.architecture", "unknown")) != "unknown":
        caveats = [f"The tensors keep the names and the arrangement of llama.cpp's {architecture!r}, without a config."]
    markers = [ROPE_FACTORS] if heads and config and entries.pop(ROPE_FACTORS, None) else []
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


def _weight_entry(source: Source, stored: str, name: str, spec: BlockSpec, heads: Heads | None) -> Entry:
    if (scheme := _SCHEMES.get(spec.type.name)) is None:
        raise CheckpointError(
            f"{source.path}: {stored!r} is {spec.type.name}, whose elements are integers, not FP4",
            f"start from the original model, or {AS_STORED}",
        )
    module, shape = stored.removesuffix(".weight"), spec.values_shape
    names, per_matrix, global_scale, activations = [stored], False, None, None
    if scheme == nvfp4 and (scale := source.tensors.get(f"{module}.scale")):
        per_matrix = scale.spec.size != 1
        if module == stored or scale.spec.dtype != "F32" or (per_matrix and scale.spec.shape != shape[:-2]):
            raise CheckpointError(
                f"{source.path}: '{module}.scale' is {scale.spec.dtype} {scale.spec.shape}, but a '.weight' of shape "
                f"{shape} has one F32 tensor scale, or one for each expert"
            )
        names.append(f"{module}.scale")
        global_scale = partial(parts.read_global_scale, scale, "multiplier", shape[:-2] if per_matrix else ())
    if scheme == nvfp4 and f"{module}.input_scale" in source.tensors:
        activations = nvfp4
    return Entry(
        scheme.element.name,
        shape,
        tuple(names),
        sum(source.tensors[each].spec.nbytes for each in names),
        partial(_read_weight, source.tensors[stored], scheme, shape, global_scale, name, heads),
        scheme,
        per_matrix=per_matrix,
        activations=activations,
        factor=global_scale,
    )


def _read_weight(
    tensor: Tensor, scheme: Scheme, shape: tuple[int, ...], global_scale: Any, name: str, heads: Heads | None
) -> Quantized:
    rows = tensor.data.reshape(math.prod(shape[:-1]), tensor.spec.shape[-1])
    elements, scales = blocks.separate(TYPE_NAMES[scheme], rows, heads and heads.order(name, shape, back=True))
    if (code := scales.max(initial=0)) > LARGEST_SCALE[scheme]:
        if code != 0x7F:
            raise CheckpointError(
                f"{name!r} has the block scale {code:02X}, which ggml and {scheme} decode differently",
                "quantize the original model again",
            )
        scales[scales == 0x7F] = 0  # ggml decodes this code as zero
    return Quantized(
        Array.from_bytes(elements, scheme.element, shape),
        scales.view(scheme.scale.numpy).reshape(scheme.scales_shape(shape)),
        scheme,
        tensor_scale=global_scale().values if global_scale else np.ones((), np.float32) if scheme == nvfp4 else None,
    )


def _read_kept(tensor: Tensor, name: str, heads: Heads | None) -> NDArray[Any]:
    order = heads and heads.order(name, tensor.spec.shape, back=True)
    return tensor.to_numpy() if order is None else tensor.to_numpy()[order]


def _llama_config(
    fields: Mapping[str, Value], entries: Mapping[str, Entry], original: dict[str, Any] | None
) -> dict[str, Any]:
    """Returns the `original` config if the fields still agree with it, and otherwise builds one from them."""
    rope, embedding = entries.get(ROPE_FACTORS), entries.get(EMBEDDING)
    if rope and rope.dtype != "float32":
        raise Unsupported(f"its {ROPE_FACTORS} are {rope.dtype}")
    factors = rope.read() if rope else None
    with suppress(Unsupported):
        settings = Llama.from_config(original or {})
        stored = {key: value for key, value in fields.items() if key.startswith("llama.")}
        if original and settings.fields() == stored and settings.has_factors(factors):
            return original
    if unknown := next((name for name in entries if name != ROPE_FACTORS and not llama.gguf_name(name)), None):
        raise Unsupported(f"transformers has no place for {unknown!r}")
    if not (embedding and embedding.shape):
        raise Unsupported("it has no embedding")
    config = Llama.from_fields(fields, embedding.shape[0], factors).config(entries)
    numbers = {key: fields.get(f"tokenizer.ggml.{key}") for key in ("bos_token_id", "eos_token_id")}
    return config | {key: int(number) for key, number in numbers.items() if isinstance(number, np.integer)}
