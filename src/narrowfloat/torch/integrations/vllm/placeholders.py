"""Tensors without memory, which record where a model's own loading code puts each piece of a checkpoint.

Each of vLLM's models renames, fuses and shards its weights in its own way, by copying views of the checkpoint's tensors
into views of its parameters. We run that code on placeholders, and then cut the packed weights in the same way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import UnavailableError
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.torch_internals import map_tensors, wrapper_subclass

aten = torch.ops.aten


@dataclass(eq=False)
class Stored:
    """A quantized tensor in the checkpoint.

    Attributes:
        was_expanded: whether the model needed its values, and not only a view of it.
    """

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Quantized]
    was_expanded: bool = False

    def expand(self, dtype: torch.dtype) -> Tensor:
        self.was_expanded = True
        return dequantize(self.read(), dtype).contiguous()


class Region(NamedTuple):
    """A rectangle in one matrix of a tensor. `leading` indexes that matrix."""

    leading: tuple[int, ...]
    rows: slice
    columns: slice
    is_transposed: bool


class Piece(NamedTuple):
    """A matrix that was copied into a weight. It is a region of a quantized tensor, or floats, or None for zeros."""

    target: Region
    value: tuple[Stored, Region] | Tensor | None


@dataclass(eq=False)
class Slot:
    """A layer's weight on this rank, with the pieces that have been copied into it."""

    name: str
    shape: tuple[int, ...]
    pieces: list[Piece] = field(default_factory=list)

    def record(self, target: Tensor, source: Tensor | None) -> None:
        if not target.numel():
            return
        source = None if source is None else source.expand(target.shape)
        if isinstance(source, Placeholder) and not source.is_rectangular():
            source = source.values()
        if target.ndim > 2:
            for index, matrix in enumerate(target):
                self.record(matrix, None if source is None else source[index])
            return
        if (region := find_region(target, self.shape)) is None:
            raise unsupported(self.name, "fills it with strides")
        if source is not None and region.is_transposed:
            source = source.mT
        if isinstance(source, Placeholder) and isinstance(stored := source.owner, Stored):
            origin = find_region(source.geometry, stored.shape)
            self.pieces.append(Piece(region, (stored, origin) if origin else source.values()))
        else:
            self.pieces.append(Piece(region, source))


class Placeholder(Tensor):
    """A view of a `Stored` or a `Slot`. `geometry` is the same view of a contiguous tensor on the meta device."""

    owner: Stored | Slot
    geometry: Tensor

    def __new__(
        cls, owner: Stored | Slot, dtype: torch.dtype, device: object, geometry: Tensor | None = None
    ) -> "Placeholder":
        geometry = torch.empty(owner.shape, device="meta") if geometry is None else geometry
        self: Placeholder = wrapper_subclass(cls, geometry.shape, dtype, device)
        self.owner, self.geometry = owner, geometry
        return self

    def __repr__(self) -> str:
        return f"Placeholder({self.owner.name}, shape={tuple(self.shape)})"

    def is_rectangular(self) -> bool:
        matrix = self.geometry[(0,) * (self.ndim - 2)]
        return isinstance(self.owner, Stored) and find_region(matrix, self.owner.shape) is not None

    def values(self) -> Tensor:
        if isinstance(self.owner, Slot):
            raise unsupported(self.owner.name, "reads it before it is loaded")
        view, whole = self.geometry, self.owner.expand(self.dtype)
        return whole.as_strided(view.shape, view.stride(), view.storage_offset()).contiguous()

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, first = keywords or {}, arguments[0]
        if isinstance(first, cls):
            if (view := first._view(function, arguments[1:], keywords)) is not None:
                return view
            is_zeroing = function is aten.zero_.default or (function is aten.fill_.Scalar and arguments[1] == 0)
            if isinstance(first.owner, Slot) and (is_zeroing or function is aten.copy_.default):
                first.owner.record(first.geometry, None if is_zeroing else arguments[1])
                return first
            if function.overloadpacket.__name__.endswith("_"):
                raise unsupported(first.owner.name, f"changes it with {function}")
        arguments, keywords = map_tensors(cls, cls.values, (arguments, keywords))
        return function(*arguments, **keywords)

    def _view(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Returns the operation's result if it only selects or copies elements, and otherwise None."""
        if function in (aten.clone.default, aten._to_copy.default):
            dtype, device = keywords.get("dtype") or self.dtype, keywords.get("device") or self.device
            return Placeholder(self.owner, dtype, device, self.geometry) if dtype.is_floating_point else None
        # These two would depend on the dtype or the strides, which the geometry does not share.
        if not function.is_view or function in (aten.view.dtype, aten.as_strided.default):
            return None
        try:
            views = function(self.geometry, *arguments, **keywords)
        except (RuntimeError, ValueError):  # a reshape that needs a copy
            return None
        return map_tensors(Tensor, lambda view: Placeholder(self.owner, self.dtype, self.device, view), views)


def find_region(view: Tensor, shape: tuple[int, ...]) -> Region | None:
    """Returns where a matrix lies in the contiguous tensor of `shape` that it views, or None if it is no rectangle."""
    if view.ndim != 2 or len(shape) < 2:
        return None
    offset, start = view.storage_offset(), list[int]()
    for length in reversed(shape):
        offset, index = divmod(offset, length)
        start.insert(0, index)
    *leading, row, column = start
    for is_transposed, matrix in ((False, view), (True, view.mT)):
        height, width = matrix.shape
        is_dense = (height == 1 or matrix.stride(0) == shape[-1]) and (width == 1 or matrix.stride(1) == 1)
        if is_dense and row + height <= shape[-2] and column + width <= shape[-1]:
            return Region(tuple(leading), slice(row, row + height), slice(column, column + width), is_transposed)
    return None


def unsupported(name: str, action: str) -> UnavailableError:
    return UnavailableError(
        f"--quantization narrowfloat cannot load {name}, because vLLM's code for this model {action}",
        "try --model-impl transformers, or serve it without the plug-in",
    )
