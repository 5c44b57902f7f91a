"""Stubs of csrc/dlpack.cpp. A device is (type, index), a type is (code, bits, lanes), and strides count elements."""

from collections.abc import Sequence
from typing import Any

def produce(
    owner: object,
    address: int,
    device: tuple[int, int],
    type: tuple[int, int, int],
    shape: Sequence[int],
    strides: Sequence[int],
    flags: int | None,
) -> object:
    """Returns a capsule that keeps `owner` alive until its consumer is done. `flags=None` makes a legacy one."""

def consume(
    capsule: object,
) -> tuple[object, int, tuple[int, int], tuple[int, int, int], tuple[int, ...], tuple[int, ...], int, int]:
    """Marks `capsule` as used, and returns the fields of `capsules.Received`.

    The producer's deleter runs when `owner` is dropped. Raises `BufferError` if no tensor can have those fields.
    """

def host_view(
    owner: object, address: int, bits: int, shape: Sequence[int], strides: Sequence[int], read_only: bool
) -> Any:
    """Returns a NumPy array of unsigned integers that keeps `owner` alive."""
