"""What has been worked out about a weight, kept for as long as the weight lives and its memory stays where it is."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from narrowfloat.ops.torch_tensors import tensors_of

_Value = TypeVar("_Value")
_Addresses = list[tuple[Callable[[], int], int]]  # how to read each tensor's address, and what it was


class WeightCache(Generic[_Value]):
    """A table for each weight, found by identity. Its values may view the weight's memory, but not hold the weight.

    Torch moves a tensor's memory when its storage is resized or shared with another process. That drops the table.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[dict[Any, _Value], _Addresses, object]] = {}

    def find(self, weight: object) -> dict[Any, _Value] | None:
        if (entry := self._entries.get(id(weight))) is None:
            return None
        for read, address in entry[1]:
            if read() != address:
                self._entries.pop(id(weight), None)
                return None
        return entry[0]

    def find_or_add(self, weight: object) -> dict[Any, _Value]:
        if (table := self.find(weight)) is None:
            table, entries, key = {}, self._entries, id(weight)
            addresses = [(tensor.data_ptr, tensor.data_ptr()) for tensor in tensors_of(weight)]
            entries[key] = table, addresses, weakref.ref(weight, lambda _: entries.pop(key, None))
        return table
