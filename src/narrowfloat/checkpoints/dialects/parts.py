"""Helpers for the usual storage of a weight: row-major elements and scales, each in a tensor of its own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.arrays.array import Array, swap_last
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import BITS, FLOATS, Tensor, TensorSpec
from narrowfloat.checkpoints.dialects.interface import OutputWeight
from narrowfloat.checkpoints.entries import Entry, dtype_name
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.checkpoints.sources.opening import AS_STORED, RESTORE, TEXT_CONFIGS, Source
from narrowfloat.errors import CheckpointError
from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.spellings import SAFETENSORS_NAMES

ORDINARY_SCALES = (dtypes.float32, dtypes.bfloat16, dtypes.float16)
HIDDEN_METHOD = "stored_quant_method"
"""The config key that holds the real `quant_method` when that is hidden from loaders that would misread the output."""
_TILE = 256


def quantization_config(source: Source) -> Mapping[str, Any]:
    """Returns the `quantization_config` of the config or of its language model, or an empty mapping."""
    config = source.config or {}
    for holder in (config, *map(config.get, TEXT_CONFIGS)):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and (found := holder.get(key)):
                if not isinstance(found, dict):
                    raise CheckpointError(f"{source.path}: {key} is {found!r}", "it should be a JSON object")
                if isinstance(method := found.get(HIDDEN_METHOD, found.get("quant_method")), str):
                    return found | {"quant_method": method.lower().replace("compressed_", "compressed-")}
                return found
    return {}


def modules_with(source: Source, suffix: str) -> Iterator[str]:
    """Yields the name of each tensor that ends in `suffix`, without that suffix."""
    return (name.removesuffix(suffix) for name in source.tensors if name.endswith(suffix))


def stored(source: Source, name: str, owner: str) -> Tensor:
    """Returns the stored tensor `name`. If it is missing, the error says that `owner` needs it."""
    if name not in source.tensors:
        raise CheckpointError(f"{source.path}: {owner!r} is missing its {name!r}", RESTORE)
    return source.tensors[name]


def scale_dtype(source: Source, name: str, owner: str) -> DType:
    """Returns the dtype of the scales `name`, taking U8 as E8M0."""
    spec = stored(source, name, owner).spec
    dtype = dtypes.float8_e8m0fnu if spec.dtype == "U8" else FLOATS.get(spec.dtype)
    if dtype is None or not 8 <= dtype.bits <= 32:
        raise CheckpointError(f"{source.path}: the scales {name!r} are {spec.dtype}, which is not understood")
    return dtype


def weight_entry(
    source: Source,
    scheme: Scheme,
    elements: str,
    scales: str,
    tensor_scale: str | None = None,
    *,
    convention: ScaleConvention = "multiplier",
    shape: tuple[int, ...] | None = None,
    activations: Scheme | None = None,
) -> Entry:
    """Returns the entry for a weight stored in the named tensors, after checking them against `scheme`.

    Narrow dtypes may be stored as integers, and scales may have more or fewer axes of length 1. `shape` defaults to
    the shape of the elements with their last axis unpacked.
    """
    data, scale_data = stored(source, elements, scales), stored(source, scales, elements)
    for name, tensor, dtype in ((elements, data, scheme.element), (scales, scale_data, scheme.scale)):
        raw = ("U8", "U32", *["I8"] * (dtype.bits < 8)) if dtype.is_narrow else ()  # INT8 must not pass for FP8
        if tensor.spec.dtype not in (SAFETENSORS_NAMES.get(dtype), *raw):
            raise CheckpointError(f"{source.path}: {name!r} is {tensor.spec.dtype}, where {scheme} has {dtype}")
    if shape is None:
        *leading, width = data.spec.shape or (0,)
        shape = (*leading, width * BITS[data.spec.dtype] // scheme.element.bits)
    if len(shape) < 2 or math.prod(shape[:-1]) * shape[-1] * scheme.element.bits != 8 * data.spec.nbytes:
        raise CheckpointError(f"{source.path}: {elements!r} has the shape {data.spec.shape}, and is no {scheme} matrix")

    for_each = (*shape[:-2], *scheme.scales_shape(shape)[-2:])
    found = _squeezed(scale_data.spec.shape)
    scales_shape = for_each if found == _squeezed(for_each) else scheme.scales_shape(shape)
    if found != _squeezed(scales_shape) or BITS[scale_data.spec.dtype] != scheme.scale.bits:
        raise CheckpointError(
            f"{source.path}: {scales!r} is {scale_data.spec.dtype} {scale_data.spec.shape}, but {scheme} of shape "
            f"{shape} has {scheme.scale} scales of shape {scales_shape}",
            "the config does not describe these tensors",
        )
    per_matrix = scheme.block == (None, None) and math.prod(scales_shape) > 1
    names, global_scale = [elements, scales], None
    if tensor_scale is not None:
        tensor = _ordinary(source, tensor_scale, elements)
        per_matrix = tensor.spec.size != 1
        if per_matrix and _squeezed(tensor.spec.shape) != _squeezed(shape[:-2]):
            raise CheckpointError(
                f"{source.path}: {tensor_scale!r} has the shape {tensor.spec.shape}, but a weight of shape {shape} has "
                "one tensor scale, or one for each expert"
            )
        names.append(tensor_scale)
        global_scale = partial(read_global_scale, tensor, convention, shape[:-2] if per_matrix else ())
    return Entry(
        scheme.element.name,
        shape,
        tuple(names),
        sum(source.tensors[name].spec.nbytes for name in names),
        partial(_read_weight, scheme, data, shape, scale_data, scales_shape, global_scale),
        scheme,
        per_matrix=per_matrix,
        activations=activations,
        factor=global_scale,
        form=convention,
    )


def scale_entry(source: Source, name: str, convention: ScaleConvention = "multiplier") -> Entry:
    """Returns the entry for the activation or KV cache scale `name`. It reads as a multiplier."""
    tensor = _ordinary(source, name, name)
    global_scale = partial(read_global_scale, tensor, convention, tensor.spec.shape)
    if convention == "multiplier":
        return Entry(dtype_name(tensor.spec), tensor.spec.shape, (name,), tensor.spec.nbytes, tensor.to_numpy)
    read = partial(read_multiplier, global_scale)
    return Entry("float32", tensor.spec.shape, (name,), tensor.spec.nbytes, read, factor=global_scale, form=convention)


def refuse_surplus(source: Source, entries: Mapping[str, Entry], parameters: Sequence[str]) -> None:
    """Raises an error if a tensor whose name ends in one of `parameters` belongs to no entry."""
    used = {part for entry in entries.values() for part in entry.parts}
    for name in source.tensors:
        if name.rpartition(".")[2] in parameters and name not in used:
            raise CheckpointError(
                f"{source.path}: the scale {name!r} belongs to nothing that the config describes", AS_STORED
            )


def read_global_scale(tensor: Tensor, convention: ScaleConvention, shape: tuple[int, ...]) -> GlobalScale:
    return GlobalScale(tensor.to_numpy().astype(np.float32).reshape(shape), convention)


def read_multiplier(global_scale: Any) -> NDArray[np.float32]:
    values: NDArray[np.float32] = global_scale().to("multiplier")
    return values


def _read_weight(
    scheme: Scheme,
    elements: Tensor,
    shape: tuple[int, ...],
    scales: Tensor,
    scales_shape: tuple[int, ...],
    global_scale: Any,
) -> Quantized:
    return Quantized(
        Array.from_bytes(elements.data, scheme.element, shape),
        scales.data.view(scheme.scale.numpy).reshape(scales_shape)
        if scheme.scale.is_narrow
        else scales.to_numpy().reshape(scales_shape),
        scheme,
        tensor_scale=global_scale and read_multiplier(global_scale),
    )


def _ordinary(source: Source, name: str, owner: str) -> Tensor:
    tensor = stored(source, name, owner)
    if FLOATS.get(tensor.spec.dtype) not in ORDINARY_SCALES:
        raise CheckpointError(f"{source.path}: the scale {name!r} is {tensor.spec.dtype}, not F32, BF16 or F16")
    return tensor


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def elements_spec(weight: OutputWeight) -> TensorSpec:
    """Returns the usual spec for elements: FP8 in its own dtype, and narrower types as packed bytes."""
    element = weight.scheme.element
    if element.bits == 8:
        return TensorSpec(SAFETENSORS_NAMES[element], weight.shape)
    return TensorSpec("U8", (*weight.shape[:-1], element.row_bytes(weight.shape[-1])))


def scales_spec(weight: OutputWeight, scalar_shape: tuple[int, ...] = ()) -> TensorSpec:
    """Returns the usual spec for scales, with E8M0 as U8. A single per-tensor scale gets `scalar_shape`."""
    scheme = weight.scheme
    shape = scalar_shape if scheme.block == (None, None) and not weight.per_matrix else weight.scales_shape
    return TensorSpec("U8" if scheme.scale == dtypes.float8_e8m0fnu else SAFETENSORS_NAMES[scheme.scale], shape)


def scales_data(value: Quantized) -> NDArray[Any]:
    """Returns the block scales in their logical shape, as bytes if their dtype is narrow."""
    data: NDArray[Any] = value.scales.data if isinstance(value.scales, Array) else value.scales
    return data


def has_whole_blocks(weight: OutputWeight, scheme: Scheme) -> bool:
    """Returns whether the row length is a multiple of the scheme's block length."""
    return weight.shape[-1] % (scheme.block[1] or 1) == 0


def experts_of(module: str) -> str:
    """Returns the name of the module that holds this expert and its siblings."""
    return module.partition(".experts.")[0] + ".experts"


def transpose_bytes(stack: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Transposes the last two axes. Each tile goes through padded scratch rows, to avoid cache set conflicts."""
    result, scratch = np.empty(swap_last(stack.shape), np.uint8), np.empty((_TILE, _TILE + 64), np.uint8)
    *leading, height, width = stack.shape
    for index, top, left in product(np.ndindex(*leading), range(0, height, _TILE), range(0, width, _TILE)):
        tile = stack[index][top : top + _TILE, left : left + _TILE]
        copy = scratch[: len(tile), : tile.shape[1]]
        copy[...] = tile
        result[index][left : left + _TILE, top : top + _TILE] = copy.T
    return result
