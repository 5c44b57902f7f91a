"""Describes a GGUF file's tensors as entries, under transformers' names and in its arrangement if those are known."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.gguf import BlockSpec
from narrowfloat.checkpoints.containers.interface import Tensor
from narrowfloat.checkpoints.dialects import parts
from narrowfloat.checkpoints.dialects.gguf import blocks
from narrowfloat.checkpoints.dialects.gguf.names import Layout
from narrowfloat.checkpoints.dialects.gguf.spec import LARGEST_SCALE, TYPE_NAMES
from narrowfloat.checkpoints.entries import Entry, decoded_entry, dtype_name
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.sources.opening import AS_STORED, Source
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.schemes import Scheme, fp8_tensor, nvfp4

_SCHEMES = {kind: scheme for scheme, kind in TYPE_NAMES.items()} | {"F8_E4M3": fp8_tensor}
_SCALED = ("NVFP4", "F8_E4M3")
_MAX_EXPERTS = 4096


@dataclass(frozen=True)
class _Rows:
    """The stored rows of one of transformers' tensors. A row of any ggml type is whole bytes, so it can be moved.

    Attributes:
        tensors: one tensor, or the gate and up projections whose rows alternate.
        expert: the index in the stored stack, if it is one expert's.
        order: returns the rows' permutation, if there is one.
    """

    tensors: tuple[Tensor, ...]
    expert: int | None
    order: Callable[[], NDArray[np.intp] | None]

    def arranged(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(self.tensors) > 1:
            return (shape[0], 2 * shape[1], *shape[2:])
        return shape if self.expert is None else shape[1:]

    def read(self) -> NDArray[Any]:
        data = self.tensors[0].to_numpy()
        if len(self.tensors) > 1:
            return np.stack([data, self.tensors[1].to_numpy()], 2).reshape(self.arranged(data.shape))
        data = data if self.expert is None else data[self.expert]
        return data if (order := self.order()) is None else data[order]

    def read_matrix(self) -> NDArray[Any]:
        data = self.read()
        return data.reshape(math.prod(data.shape[:-1]), data.shape[-1])


def entries(source: Source, layout: Layout | None) -> dict[str, Entry]:
    """Returns an entry for every tensor but the weights' global scales, which are parts of their weights."""
    origins: dict[tuple[str, int | None], list[str]] = {}
    for stored, tensor in sorted(source.tensors.items()):
        n_experts = length if (length := next(iter(tensor.spec.shape), 0)) <= _MAX_EXPERTS else 0
        found = layout.origins(stored, n_experts) if layout else []
        module, _, suffix = stored.rpartition(".")
        if suffix == "scale" and ((owner := source.tensors.get(f"{module}.weight")) or found):
            if not (owner and _type_name(owner) in _SCALED):
                raise CheckpointError(f"{source.path}: {stored!r} is the scale of no NVFP4 or FP8 weight", AS_STORED)
            continue
        for origin in found or [(stored, None)]:
            origins.setdefault(origin, []).append(stored)
    result: dict[str, Entry] = {}
    for (name, expert), names in origins.items():
        is_pair = bool(layout and layout.is_interleaved and ".gate_up_proj" in name and names != [name])
        if name in result or (len(names) > 1 and (not is_pair or name in names)):
            raise CheckpointError(f"{source.path} has two tensors that stand for {name!r}")
        specs = [source.tensors[each].spec for each in names]
        if is_pair and (len(specs) != 2 or specs[0] != specs[1] or len(specs[0].shape) < 2 - name.endswith("scale")):
            raise CheckpointError(f"{source.path}: {names[0]!r} has no other half of its type and shape", AS_STORED)
        entry = _entry(source, layout, name, expert, names)
        is_stack = layout and layout.is_interleaved and len(entry.shape) == 3 and name not in names
        if is_stack and not entry.scheme:  # only quantized experts are a `.weight` of (experts, out, in)
            shape, name = (entry.shape[0], entry.shape[2], entry.shape[1]), name.removesuffix(".weight")
            read = partial(_read_transposed, entry.read)
            entry = replace(entry, shape=shape, read=read, chunks=entry.chunks and partial(_each_matrix, read))
        result[name] = entry
    return result


def _entry(source: Source, layout: Layout | None, name: str, expert: int | None, names: list[str]) -> Entry:
    tensors = tuple(source.tensors[each] for each in names)
    spec, kind = tensors[0].spec, _type_name(tensors[0])
    shape = spec.values_shape if isinstance(spec, BlockSpec) else spec.shape
    n_sharing, owned = (1, tuple(names)) if expert is None else (shape[0], ())
    if name.endswith(".input_scale"):
        read = partial(_read_scale, name, tensors, expert, shape if expert is None else ())
        entry = parts.scale_entry(source, names[0])
        if expert is None and len(names) == 1:
            return entry
        return Entry(
            "float32", shape if expert is None else (), owned, spec.nbytes // n_sharing, partial(_values, read)
        )
    rows = _Rows(tensors, expert, _no_order)
    shape = rows.arranged(shape)
    if layout and layout.order(name, shape) is not None:
        rows = replace(rows, order=partial(layout.order, name, shape, back=True))
    nbytes = len(tensors) * spec.nbytes // n_sharing
    if kind == "Q8_0":
        return decoded_entry(shape, owned, nbytes, partial(_read_q8_0, rows))
    if not isinstance(spec, BlockSpec):
        offset = layout.offset(name) if layout and name not in names else 0.0
        return Entry(dtype_name(spec), shape, owned, nbytes, partial(_read_kept, rows, offset))
    if (scheme := _SCHEMES.get(kind)) is None:
        raise CheckpointError(
            f"{source.path}: {names[0]!r} is {kind}, and the only integer type that is read is Q8_0",
            f"start from the original model, or {AS_STORED}",
        )
    modules = [each.removesuffix(".weight") for each in names]
    scales = {f"{each}.scale": source.tensors.get(f"{each}.scale") for each in modules if kind in _SCALED}
    for key, scale in scales.items():
        fits = scale and (scale.spec.size == 1 or scale.spec.shape == spec.shape[:-2]) and scale.spec.dtype == "F32"
        if scale and (modules == names or not fits):
            raise CheckpointError(
                f"{source.path}: {key!r} is {scale.spec.dtype} {scale.spec.shape}, but a '.weight' of shape "
                f"{spec.values_shape} has one F32 tensor scale, or one for each expert"
            )
    present = {key: scale for key, scale in scales.items() if scale}
    per_matrix = expert is None and any(scale.spec.size != 1 for scale in present.values())
    read_scale = partial(_read_scale, name, tuple(scales.values()) or (None,), expert, shape[:-2] * per_matrix)
    return Entry(
        scheme.element.name,
        shape,
        (*owned, *present) if owned else (),
        nbytes + sum(scale.spec.nbytes for scale in present.values()) // n_sharing,
        partial(_read_fp8 if scheme == fp8_tensor else _read_fp4, name, rows, scheme, shape, read_scale),
        scheme,
        per_matrix=per_matrix,
        activations=scheme if kind in _SCALED and f"{modules[0]}.input_scale" in source.tensors else None,
        factor=read_scale if present and scheme == nvfp4 else None,
    )


def _type_name(tensor: Tensor) -> str:
    return tensor.spec.type.name if isinstance(tensor.spec, BlockSpec) else tensor.spec.dtype


def _no_order() -> None:
    return None


def _values(read: Callable[[], GlobalScale]) -> NDArray[np.float32]:
    return read().values


def _read_scale(
    name: str, tensors: tuple[Tensor | None, ...], expert: int | None, shape: tuple[int, ...]
) -> GlobalScale:
    """Returns the scale that `tensors` agree on. One that is absent is 1."""
    first, *others = (
        each.to_numpy().astype(np.float32).ravel() if each else np.ones(1, np.float32) for each in tensors
    )
    if any((first != other).any() for other in others):
        raise CheckpointError(f"the halves of {name!r} have different scales, so they are not one tensor", AS_STORED)
    return GlobalScale(np.resize(first if expert is None else first[expert % len(first)], shape), "multiplier")


def _read_fp4(name: str, rows: _Rows, scheme: Scheme, shape: tuple[int, ...], read_scale: Any) -> Quantized:
    elements, scales = blocks.separate(TYPE_NAMES[scheme], rows.read_matrix())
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
        tensor_scale=read_scale().values if scheme == nvfp4 else None,
    )


def _read_fp8(name: str, rows: _Rows, scheme: Scheme, shape: tuple[int, ...], read_scale: Any) -> Quantized:
    scales = read_scale().values
    scales = scales.reshape((*scales.shape, 1, 1) if scales.ndim else scheme.scales_shape(shape))
    return Quantized(Array.from_bytes(rows.read_matrix(), scheme.element, shape), scales, scheme)


def _read_q8_0(rows: _Rows) -> Iterator[NDArray[np.float32]]:
    return blocks.from_q8_0(rows.read_matrix())


def _read_kept(rows: _Rows, offset: float) -> NDArray[Any]:
    values = rows.read()
    return values - values.dtype.type(offset) if offset else values


def _each_matrix(read: Callable[[], NDArray[Any]]) -> Iterator[NDArray[Any]]:
    return iter(read())


def _read_transposed(read: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    return np.ascontiguousarray(read().swapaxes(1, 2))
