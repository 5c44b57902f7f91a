"""Our own dialect: each tensor's buffers as they are in memory, and their description in the file's metadata.

docs/reference/files.md specifies it. The schema only ever grows.
"""

import json
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from narrowfloat.architectures import Role
from narrowfloat.architectures.roles import QUANTIZED_BY_DEFAULT
from narrowfloat.arrays.array import Array, arrange, swap_last
from narrowfloat.arrays.description import Description, describe, part_names, stored_bytes_shape
from narrowfloat.arrays.quantized import Quantized, assemble, rebuild
from narrowfloat.backends.interface import Buffer
from narrowfloat.checkpoints.containers import safetensors
from narrowfloat.checkpoints.containers.interface import Data, File, Tensor, TensorSpec
from narrowfloat.checkpoints.dialects import encoder
from narrowfloat.checkpoints.dialects.file_layout import FileLayout
from narrowfloat.checkpoints.dialects.interface import (
    OutputModel,
    OutputWeight,
    ParsedCheckpoint,
    StaticScale,
    StoredScale,
)
from narrowfloat.checkpoints.dialects.parts import read_factor
from narrowfloat.checkpoints.entries import Entry, dtype_name
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.checkpoints.sources.opening import Source
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError, Error
from narrowfloat.formats.dtypes import ALL_DTYPES, DType, float32
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.spellings import SAFETENSORS_NAMES
from narrowfloat.ops.geometry import scales_are_per_matrix

KEY = "narrowfloat"
VERSION = (1, 0)
_VERSION_TEXT = "{}.{}".format(*VERSION)
_OTHER_FORMS: tuple[ScaleConvention, ...] = ("divisor", "amax")


@dataclass(frozen=True)
class Stored:
    """A narrow tensor as it goes into a file. `specs` and `buffers` are by stored name."""

    description: Description
    specs: dict[str, TensorSpec]
    buffers: dict[str, Buffer]


def store(
    name: str, value: Array | Quantized, dtypes: Container[str] = safetensors.DTYPES, taken: Container[str] = ()
) -> Stored:
    """How a container that has `dtypes` holds `value`, under names that are not `taken` by other tensors."""
    if isinstance(value, Quantized):
        value = assemble(value, elements=value.elements.pack())
    else:  # row-major, so that a reader that ignores the description still has it right
        value = value.pack() if value.tiling else arrange(value, True, False, None)
    description, buffers = describe(value)
    result = Stored({**description, "parts": {}}, {}, {})
    for part, buffer in buffers.items():
        stored_name = name
        if isinstance(value, Quantized):  # not under `name`, where such a reader would take them for the values
            stored_name = f"{name}.{part}"
            while stored_name in taken:
                stored_name += "_"
        result.description["parts"][part] = stored_name
        result.specs[stored_name] = _spec(description[part], buffer, dtypes)
        result.buffers[stored_name] = buffer
    return result


def _spec(part: Description, buffer: Buffer, dtypes: Container[str]) -> TensorSpec:
    dtype, shape = ALL_DTYPES[part["dtype"]], tuple(part["shape"])
    if part.get("transposed"):
        shape = (*shape[:-2], shape[-1], shape[-2])
    # safetensors' torch loader refuses a whole file that has FP6, or FP4 in odd rows.
    is_usable = dtype.bits >= 8 or (dtype.bits == 4 and (shape or (1,))[-1] % 2 == 0)
    if is_usable and "tiling" not in part and SAFETENSORS_NAMES.get(dtype) in dtypes:
        return TensorSpec(SAFETENSORS_NAMES[dtype], shape)
    return TensorSpec("U8", tuple(buffer.shape), opaque=True)


def file_metadata(descriptions: Mapping[str, Description]) -> dict[str, str]:
    return {KEY: json.dumps({"version": _VERSION_TEXT, "tensors": descriptions}, separators=(",", ":"))}


def recognizes(source: Source) -> bool:
    return KEY in source.metadata


def lacks(source: Source) -> str | None:
    has_parts = any(name.endswith(".weight.elements") for name in source.tensors)
    return f"the key {KEY!r} in its header's metadata" if has_parts else None


def read(source: Source) -> ParsedCheckpoint:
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
    return ParsedCheckpoint(entries)


def _parse(path: Path, file: File) -> tuple[tuple[int, int], dict[str, Any]]:
    text = file.metadata[KEY].encode(errors="surrogatepass")
    content = jsonfile.parse_object(text, f"the description in {path}", may_repeat=False)
    found = content.get("version")
    if not (isinstance(found, str) and (match := re.fullmatch(r"([1-9][0-9]{0,8})\.([0-9]{1,9})", found))):
        raise CheckpointError(f"{path} has the format version {found!r}, which should be like {_VERSION_TEXT!r}")
    if int(match[1]) > VERSION[0]:
        raise CheckpointError(f"{path} {_newer(found)}")
    if not isinstance(content.get("tensors"), dict):
        raise CheckpointError(f"{path}: the description should have an object named 'tensors'")
    return (int(match[1]), int(match[2])), content["tensors"]


def _newer(version: str) -> str:
    return f"is in version {version} of narrowfloat's format, and this release reads {_VERSION_TEXT}; upgrade it"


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
    likeness = repr(({**description, "parts": None}, [(part, each.spec, each.order) for part, each in tensors.items()]))
    try:
        value = checked[likeness] if likeness in checked else checked.setdefault(likeness, load())
    except Error as error:
        if version <= VERSION:
            raise CheckpointError(f"{what} has a faulty {str(error).replace('Quantized:', 'description:')}") from None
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
    for form in _OTHER_FORMS:
        if t_shape is not None and (original := tensors.get(f"tensor_{form}")):
            if original.spec != TensorSpec("F32", t_shape):
                raise CheckpointError(f"{what} has a tensor_{form} that is not F32 of shape {t_shape}")
            return replace(entry, factor=partial(read_factor, original, form, t_shape), form=form)
    return entry


def _load(description: Description, tensors: Mapping[str, Tensor]) -> Array | Quantized:
    buffers = {}
    for part in set(part_names(description)) & tensors.keys():
        tensor, said = tensors[part], description[part]
        found = dtype_name(tensor.spec)
        if tensor.order or (tensor.spec.dtype != "U8" and isinstance(said, dict) and said.get("dtype") != found):
            raise CheckpointError(f"description: the {part} are stored as {found} {tensor.spec.shape}, not as {said}")
        buffers[part] = tensor.data if tensor.spec.dtype not in ("BF16", "F16", "F32") else tensor.to_numpy()
    return rebuild(description, buffers, "numpy")


def _refuse(message: str) -> NoReturn:
    raise CheckpointError(message)


class Encoder(encoder.Encoder):
    ROLES = (*QUANTIZED_BY_DEFAULT, Role.STACKED_EXPERTS)
    HOLDS_ANY_TENSOR = True

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        return (weight.scheme,)

    def scale_convention(self, weight: OutputWeight) -> ScaleConvention:
        return weight.convention

    def stored_scale(self, scale: StaticScale) -> StoredScale | None:
        return StoredScale(scale.name, scale.spec) if scale.convention == "multiplier" else None

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        return {manifest.CONFIG: {**self.config, "quantization_config": {"quant_method": KEY}}}

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        return _store_weight(weight, _without_data(weight)).specs

    def encode(self, weight: OutputWeight, value: Quantized, tensor_scale: GlobalScale | None) -> Mapping[str, Data]:
        if tensor_scale:
            value = assemble(value, tensor_scale=tensor_scale.to("multiplier"))
        return _store_weight(weight, value, tensor_scale).buffers

    @property
    def file_layout(self) -> FileLayout:
        return FileLayout(self.stem, _metadata)


def _metadata(weights: Sequence[OutputWeight]) -> dict[str, str]:
    descriptions = {each.name: _store_weight(each, _without_data(each)).description for each in weights}
    return {"format": "pt", **file_metadata(descriptions)}


def _store_weight(weight: OutputWeight, value: Quantized, tensor_scale: GlobalScale | None = None) -> Stored:
    """A tensor scale that came in another form is kept in that one too, since converting it back could change it."""
    stored = store(weight.name, value)
    if value.tensor_scale is not None and weight.convention in _OTHER_FORMS:
        name = stored.description["parts"][f"tensor_{weight.convention}"] = f"{weight.name}.tensor_{weight.convention}"
        stored.specs[name] = TensorSpec("F32", weight.tensor_scale_shape)
        stored.buffers[name] = tensor_scale and tensor_scale.values
    return stored


def _without_data(weight: OutputWeight) -> Quantized:
    """What `encode` will be given, with one zero standing for all the bytes. Most layers look alike."""
    return _zeros_like(replace(weight, name=""))


@lru_cache(256)
def _zeros_like(weight: OutputWeight) -> Quantized:
    turned, scheme = weight.axis == -2, weight.scheme

    def zeros(dtype: DType, shape: tuple[int, ...]) -> Any:
        if not dtype.is_narrow:
            return np.broadcast_to(np.zeros((), dtype.numpy), shape)
        stored = stored_bytes_shape(dtype, swap_last(shape) if turned else shape or (1,))
        return Array(np.broadcast_to(np.uint8(0), stored), dtype, shape, transposed=turned)

    return assemble(
        elements=zeros(scheme.element, weight.shape),
        scales=zeros(scheme.scale, weight.scales_shape),
        scheme=scheme,
        axis=weight.axis,
        tensor_scale=zeros(float32, weight.tensor_scale_shape) if scheme.tensor_scaled else None,
        layout="plain",
        transform=weight.transform,
    )
