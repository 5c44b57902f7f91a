"""Writes the narrowfloat dialect."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from narrowfloat.arrays.array import Array, arrange, swap_last
from narrowfloat.arrays.description import Description, describe, stored_bytes_shape
from narrowfloat.arrays.quantized import Quantized, assemble
from narrowfloat.backends.interface import Buffer
from narrowfloat.checkpoints.containers import safetensors
from narrowfloat.checkpoints.containers.interface import Data, TensorSpec
from narrowfloat.checkpoints.dialects import encoder
from narrowfloat.checkpoints.dialects.file_layout import FileLayout
from narrowfloat.checkpoints.dialects.interface import (
    OutputModel,
    OutputWeight,
    StaticScale,
    StoredScale,
)
from narrowfloat.checkpoints.dialects.narrowfloat.spec import KEY, OTHER_CONVENTIONS, VERSION_TEXT
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.formats.dtypes import ALL_DTYPES, DType, float32
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.spellings import SAFETENSORS_NAMES


@dataclass(frozen=True)
class StoredTensor:
    """A narrow tensor prepared for writing. `specs` and `buffers` are keyed by stored name."""

    description: Description
    specs: dict[str, TensorSpec]
    buffers: dict[str, Buffer]


def store(
    name: str, value: Array | Quantized, dtypes: Container[str] = safetensors.DTYPES, taken: Container[str] = ()
) -> StoredTensor:
    """Prepares `value` for a container that supports `dtypes`, avoiding the tensor names in `taken`."""
    if isinstance(value, Quantized):
        value = assemble(value, elements=value.elements.pack())
    else:  # row-major, so that a reader that ignores the description still has it right
        value = value.pack() if value.tiling else arrange(value, True, False, None)
    description, buffers = describe(value)
    result = StoredTensor({**description, "parts": {}}, {}, {})
    for part, buffer in buffers.items():
        stored_name = name
        if isinstance(value, Quantized):  # under `name`, such a reader would mistake the codes for values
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
    return {KEY: json.dumps({"version": VERSION_TEXT, "tensors": descriptions}, separators=(",", ":"))}


class Encoder(encoder.Encoder):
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

    def encode(self, weight: OutputWeight, value: Quantized, global_scale: GlobalScale | None) -> Mapping[str, Data]:
        if global_scale:
            value = assemble(value, tensor_scale=global_scale.to("multiplier"))
        return _store_weight(weight, value, global_scale).buffers

    @property
    def file_layout(self) -> FileLayout:
        return FileLayout(self.stem, _metadata)


def _metadata(weights: Sequence[OutputWeight]) -> dict[str, str]:
    descriptions = {each.name: _store_weight(each, _without_data(each)).description for each in weights}
    return {"format": "pt", **file_metadata(descriptions)}


def _store_weight(weight: OutputWeight, value: Quantized, global_scale: GlobalScale | None = None) -> StoredTensor:
    """Also stores a global scale in its original convention, because converting it back could change it."""
    stored = store(weight.name, value)
    if value.tensor_scale is not None and weight.convention in OTHER_CONVENTIONS:
        name = stored.description["parts"][f"tensor_{weight.convention}"] = f"{weight.name}.tensor_{weight.convention}"
        stored.specs[name] = TensorSpec("F32", weight.tensor_scale_shape)
        stored.buffers[name] = global_scale and global_scale.values
    return stored


def _without_data(weight: OutputWeight) -> Quantized:
    """Returns a placeholder with the structure that `encode` will be given, cached because most layers are alike."""
    return _zeros_like(replace(weight, name=""))


@lru_cache(256)
def _zeros_like(weight: OutputWeight) -> Quantized:
    transposed, scheme = weight.axis == -2, weight.scheme

    def zeros(dtype: DType, shape: tuple[int, ...]) -> Any:
        if not dtype.is_narrow:
            return np.broadcast_to(np.zeros((), dtype.numpy), shape)
        stored = stored_bytes_shape(dtype, swap_last(shape) if transposed else shape or (1,))
        return Array(np.broadcast_to(np.uint8(0), stored), dtype, shape, transposed=transposed)

    return assemble(
        elements=zeros(scheme.element, weight.shape),
        scales=zeros(scheme.scale, weight.scales_shape),
        scheme=scheme,
        axis=weight.axis,
        tensor_scale=zeros(float32, weight.tensor_scale_shape) if scheme.tensor_scaled else None,
        layout="plain",
        transform=weight.transform,
    )
