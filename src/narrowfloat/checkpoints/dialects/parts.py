"""What most dialects share: elements and scales that are stored row by row, as ours are in memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import BITS, FLOATS, Tensor, TensorSpec
from narrowfloat.checkpoints.dialects.interface import OutputWeight
from narrowfloat.checkpoints.entries import Entry, dtype_name
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.checkpoints.sources.opening import AS_STORED, RESTORE, Source
from narrowfloat.errors import CheckpointError
from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.spellings import SAFETENSORS_NAMES

ORDINARY_SCALES = (dtypes.float32, dtypes.bfloat16, dtypes.float16)
HIDDEN_METHOD = "stored_quant_method"
"""The key that holds the true `quant_method` of an output that other loaders must not recognise."""


def quantization_config(source: Source) -> Mapping[str, Any]:
    """The config's `quantization_config`, wherever it is; empty if there is none."""
    config = source.config or {}
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and (found := holder.get(key)):
                if not isinstance(found, dict):
                    raise CheckpointError(f"{source.path}: {key} is {found!r}", "it should be a JSON object")
                return found | {"quant_method": found[HIDDEN_METHOD]} if HIDDEN_METHOD in found else found
    return {}


def modules_with(source: Source, suffix: str) -> Iterator[str]:
    """What is left of each tensor's name that ends in `suffix`."""
    return (name.removesuffix(suffix) for name in source.tensors if name.endswith(suffix))


def stored(source: Source, name: str, owner: str) -> Tensor:
    """The tensor `name`, without which `owner` has no meaning."""
    if name not in source.tensors:
        raise CheckpointError(f"{source.path}: {owner!r} is missing its {name!r}", RESTORE)
    return source.tensors[name]


def scale_dtype(source: Source, name: str, owner: str) -> DType:
    """The dtype of the scales `name`. Bytes are taken for e8m0."""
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
    form: ScaleConvention = "multiplier",
    shape: tuple[int, ...] | None = None,
    activations: Scheme | None = None,
) -> Entry:
    """The weight whose parts are the stored tensors of these names, checked against `scheme`.

    A narrow part may be stored as integers, and scales may have more or fewer axes of length 1. Unless `shape` is
    given, it is that of the elements with their last axis unpacked.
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
    names, factor = [elements, scales], None
    if tensor_scale is not None:
        tensor = _ordinary(source, tensor_scale, elements)
        per_matrix = tensor.spec.size != 1
        if per_matrix and _squeezed(tensor.spec.shape) != _squeezed(shape[:-2]):
            raise CheckpointError(
                f"{source.path}: {tensor_scale!r} has the shape {tensor.spec.shape}, but a weight of shape {shape} has "
                "one tensor scale, or one for each expert"
            )
        names.append(tensor_scale)
        factor = partial(read_global_scale, tensor, form, shape[:-2] if per_matrix else ())
    return Entry(
        scheme.element.name,
        shape,
        tuple(names),
        sum(source.tensors[name].spec.nbytes for name in names),
        partial(_read_weight, scheme, data, shape, scale_data, scales_shape, factor),
        scheme,
        per_matrix=per_matrix,
        activations=activations,
        factor=factor,
        form=form,
    )


def scale_entry(source: Source, name: str, form: ScaleConvention = "multiplier") -> Entry:
    """The scale of activations or of a cache that is stored as `name`. It reads as a multiplier."""
    tensor = _ordinary(source, name, name)
    factor = partial(read_global_scale, tensor, form, tensor.spec.shape)
    if form == "multiplier":
        return Entry(dtype_name(tensor.spec), tensor.spec.shape, (name,), tensor.spec.nbytes, tensor.to_numpy)
    read = partial(read_multiplier, factor)
    return Entry("float32", tensor.spec.shape, (name,), tensor.spec.nbytes, read, factor=factor, form=form)


def cache_scales(source: Source) -> dict[str, Entry]:
    """Those that are stored under our own names, `k_scale` and `v_scale`. They come in pairs."""
    modules = dict.fromkeys([*modules_with(source, ".k_scale"), *modules_with(source, ".v_scale")])
    names = [(f"{module}.{one}_scale", f"{module}.{other}_scale") for module in modules for one, other in ("kv", "vk")]
    for name, partner in names:
        stored(source, name, partner)
    return {name: scale_entry(source, name) for name, _ in names}


def refuse_surplus(source: Source, entries: Mapping[str, Entry], parameters: Sequence[str]) -> None:
    """Makes sure that every stored tensor whose last name is among `parameters` is a part of an entry."""
    used = {part for entry in entries.values() for part in entry.parts}
    for name in source.tensors:
        if name.rpartition(".")[2] in parameters and name not in used:
            raise CheckpointError(
                f"{source.path}: the scale {name!r} belongs to nothing that the config describes", AS_STORED
            )


def read_global_scale(tensor: Tensor, form: ScaleConvention, shape: tuple[int, ...]) -> GlobalScale:
    return GlobalScale(tensor.to_numpy().astype(np.float32).reshape(shape), form)


def read_multiplier(factor: Any) -> NDArray[np.float32]:
    values: NDArray[np.float32] = factor().to("multiplier")
    return values


def _read_weight(
    scheme: Scheme, elements: Tensor, shape: tuple[int, ...], scales: Tensor, scales_shape: tuple[int, ...], factor: Any
) -> Quantized:
    return Quantized(
        Array.from_bytes(elements.data, scheme.element, shape),
        scales.data.view(scheme.scale.numpy).reshape(scales_shape)
        if scheme.scale.is_narrow
        else scales.to_numpy().reshape(scales_shape),
        scheme,
        tensor_scale=factor and read_multiplier(factor),
    )


def _ordinary(source: Source, name: str, owner: str) -> Tensor:
    tensor = stored(source, name, owner)
    if FLOATS.get(tensor.spec.dtype) not in ORDINARY_SCALES:
        raise CheckpointError(f"{source.path}: the scale {name!r} is {tensor.spec.dtype}, not F32, BF16 or F16")
    return tensor


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def elements_spec(weight: OutputWeight) -> TensorSpec:
    """FP8 under its own dtype, and anything narrower as bytes."""
    element = weight.scheme.element
    if element.bits == 8:
        return TensorSpec(SAFETENSORS_NAMES[element], weight.shape)
    return TensorSpec("U8", (*weight.shape[:-1], element.row_bytes(weight.shape[-1])))


def scales_spec(weight: OutputWeight, lone: tuple[int, ...] = ()) -> TensorSpec:
    """Under their own dtype, but e8m0 as bytes. A single scale for the whole tensor has the shape `lone`."""
    scheme = weight.scheme
    shape = lone if scheme.block == (None, None) and not weight.per_matrix else weight.scales_shape
    return TensorSpec("U8" if scheme.scale == dtypes.float8_e8m0fnu else SAFETENSORS_NAMES[scheme.scale], shape)


def scales_data(value: Quantized) -> NDArray[Any]:
    """The block scales in their logical shape: bytes if they are narrow."""
    data: NDArray[Any] = value.scales.data if isinstance(value.scales, Array) else value.scales
    return data


def has_whole_blocks(weight: OutputWeight, scheme: Scheme) -> bool:
    """Whether the rows divide into `scheme`'s blocks without a short one."""
    return weight.shape[-1] % (scheme.block[1] or 1) == 0


def experts_of(module: str) -> str:
    """The module that holds all the experts of this one's block."""
    return module.partition(".experts.")[0] + ".experts"
