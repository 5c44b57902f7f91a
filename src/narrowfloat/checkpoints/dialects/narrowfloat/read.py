"""Reads the narrowfloat dialect."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.description import Description, part_names
from narrowfloat.arrays.quantized import Quantized, rebuild
from narrowfloat.checkpoints.containers.interface import File, Tensor, TensorSpec
from narrowfloat.checkpoints.dialects.interface import (
    Reading,
)
from narrowfloat.checkpoints.dialects.narrowfloat.spec import KEY, OTHER_CONVENTIONS, VERSION, VERSION_TEXT
from narrowfloat.checkpoints.dialects.parts import read_global_scale
from narrowfloat.checkpoints.entries import Entry, dtype_name
from narrowfloat.checkpoints.sources.opening import Source
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError, Error
from narrowfloat.ops.geometry import scales_are_per_matrix

_UPGRADE = "upgrade it"


def recognizes(source: Source) -> bool:
    return KEY in source.metadata


def lacks(source: Source) -> str | None:
    has_parts = any(name.endswith(".weight.elements") for name in source.tensors)
    return f"the key {KEY!r} in its header's metadata" if has_parts else None


def read(source: Source) -> Reading:
    if not recognizes(source):
        raise CheckpointError(f"{source.path} has no key {KEY!r} in its header's metadata, so it is not in our dialect")
    entries: dict[str, Entry] = {}
    checked: dict[str, Array | Quantized] = {}  # most layers look alike, and only the first need be checked
    for path, file in source.files.items():
        if KEY in file.metadata:
            version, descriptions = _parse(path, file)
            for name, description in descriptions.items():
                if name in entries:
                    raise CheckpointError(f"tensor {name!r} is described in {path} and also in another shard")
                entries[name] = _entry(f"{path}: tensor {name!r}", version, description, file, checked)
    return Reading(entries)


def _parse(path: Path, file: File) -> tuple[tuple[int, int], dict[str, Any]]:
    text = file.metadata[KEY].encode(errors="surrogatepass")
    content = jsonfile.parse_object(text, f"the description in {path}", may_repeat=False)
    found = content.get("version")
    if not (isinstance(found, str) and (match := re.fullmatch(r"([1-9][0-9]{0,8})\.([0-9]{1,9})", found))):
        raise CheckpointError(f"{path} has the format version {found!r}, which should be like {VERSION_TEXT!r}")
    if int(match[1]) > VERSION[0]:
        raise CheckpointError(f"{path} {_newer(found)}", _UPGRADE)
    if not isinstance(content.get("tensors"), dict):
        raise CheckpointError(f"{path}: the description should have an object named 'tensors'")
    return (int(match[1]), int(match[2])), content["tensors"]


def _newer(version: str) -> str:
    return f"is in version {version} of narrowfloat's format, and this release reads {VERSION_TEXT}"


def _entry(
    what: str, version: tuple[int, int], description: Any, file: File, checked: dict[str, Array | Quantized]
) -> Entry:
    names = description.get("parts") if isinstance(description, dict) else None
    if not (names and isinstance(names, dict) and all(isinstance(name, str) for name in names.values())):
        raise CheckpointError(f"{what} should have 'parts' that name stored tensors")
    if missing := [name for name in names.values() if name not in file.tensors]:
        raise CheckpointError(f"{what} is missing its part {missing[0]!r}")
    tensors = {part: file.tensors[name] for part, name in names.items()}
    parts, nbytes = tuple(names.values()), sum(tensor.spec.nbytes for tensor in tensors.values())
    load = partial(_load, description, tensors)
    signature = repr(
        ({**description, "parts": None}, [(part, each.spec, each.order) for part, each in tensors.items()])
    )
    try:
        value = checked[signature] if signature in checked else checked.setdefault(signature, load())
    except Error as error:
        if version <= VERSION:
            raise CheckpointError(f"{what} has a faulty description ({error.problem})", error.remedy) from None
        newer = _newer("{}.{}".format(*version))
        return Entry("unknown", (), parts, nbytes, partial(_refuse, f"{what} {newer} ({error})"))
    if isinstance(value, Array):
        return Entry(value.dtype.name, value.shape, parts, nbytes, load)
    t_shape = None if value.tensor_scale is None else value.tensor_scale.shape
    per_matrix = bool(t_shape) or (
        value.scheme.block == (None, None) and scales_are_per_matrix(value.scales.shape, value.axis)
    )
    entry = Entry(
        value.scheme.element.name,
        value.shape,
        parts,
        nbytes,
        load,
        value.scheme,
        value.axis,
        value.layout,
        value.transform,
        per_matrix,
    )
    for convention in OTHER_CONVENTIONS:
        if t_shape is not None and (original := tensors.get(f"tensor_{convention}")):
            if original.spec != TensorSpec("F32", t_shape):
                raise CheckpointError(f"{what} has a tensor_{convention} that is not F32 of shape {t_shape}")
            return replace(entry, factor=partial(read_global_scale, original, convention, t_shape), form=convention)
    return entry


def _load(description: Description, tensors: Mapping[str, Tensor]) -> Array | Quantized:
    buffers = {}
    for part in set(part_names(description)) & tensors.keys():
        tensor, declared = tensors[part], description[part]
        found = dtype_name(tensor.spec)
        if tensor.order or (
            tensor.spec.dtype != "U8" and isinstance(declared, dict) and declared.get("dtype") != found
        ):
            raise CheckpointError(f"the {part} are stored as {found} {tensor.spec.shape}, not as {declared}")
        buffers[part] = tensor.data if tensor.spec.dtype not in ("BF16", "F16", "F32") else tensor.to_numpy()
    return rebuild(description, buffers, "numpy")


def _refuse(problem: str) -> NoReturn:
    raise CheckpointError(problem, _UPGRADE)
