"""Memory-maps files for reading, and detects changes to them while they are mapped."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from narrowfloat.checkpoints.storage.jsonfile import RESTORE
from narrowfloat.errors import CheckpointError

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)  # named from Python 3.13
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_MAP_FAILED = ctypes.c_void_p(-1).value
_system_mmap = ctypes.CFUNCTYPE(
    ctypes.c_void_p,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int64,
    use_errno=True,
)(("mmap", ctypes.CDLL(None)))

Mapped = NDArray[np.uint8]


class FileVersion(NamedTuple):
    """Identifies a file's contents at one time. `stamp` is its size and mtime, which also hold across machines."""

    path: Path
    stamp: tuple[int, int]
    inode: int

    @classmethod
    def of(cls, path: Path, status: os.stat_result | None = None) -> "FileVersion":
        status = status or path.stat()
        return cls(path.absolute(), (status.st_size, status.st_mtime_ns), status.st_ino)


class _Mapping(mmap.mmap):
    version: FileVersion


_MAPPED_AGAIN: WeakValueDictionary[FileVersion, Mapped] = WeakValueDictionary()


def map_file(path: Path) -> Mapped:
    """Memory-maps a file as a read-only byte array.

    The mapping is copy-on-write, because torch has no read-only tensors and a write must not crash.

    Before Python 3.13, `mmap.mmap` keeps the file's descriptor open, and a model may have more shards than the limit
    on descriptors. So an anonymous `mmap.mmap` owns the address range, and the C function maps the file over it.
    """
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if not status.st_size:
            raise CheckpointError(f"{path} is empty", RESTORE)
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        mapping = _Mapping(-1, status.st_size, flags, mmap.PROT_READ)
        mapping.version = FileVersion.of(path, status)
        mapped = np.frombuffer(memoryview(mapping), np.uint8)
        # A system without overcommit may refuse a writable private mapping, so fall back to a read-only one.
        for access in (mmap.PROT_READ | mmap.PROT_WRITE, mmap.PROT_READ):
            address = mapped.__array_interface__["data"][0]
            if _system_mmap(address, len(mapped), access, flags | _MAP_FIXED, file.fileno(), 0) != _MAP_FAILED:
                return mapped
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))


def map_again(version: FileVersion) -> Mapped:
    """Maps the same version of a file in a worker process, which may be on another machine."""
    if (file := _MAPPED_AGAIN.get(version)) is None:
        if not version.path.exists() or FileVersion.of(version.path).stamp != version.stamp:
            raise CheckpointError(
                f"{version.path} is missing here, or has changed", "all workers must see the same files"
            )
        file = _MAPPED_AGAIN[version] = map_file(version.path)
    return file


def _mapping(file: Mapped) -> _Mapping:
    mapping: _Mapping = file.base.obj  # type: ignore[union-attr]
    return mapping


def version_of(file: Mapped) -> FileVersion:
    return _mapping(file).version


def check_whole(file: Mapped) -> None:
    """Raises an error if the file was truncated, since reading a lost page would kill the process with SIGBUS."""
    opened = version_of(file)
    try:
        now = opened.path.stat()
    except OSError:  # it was removed, and the mapping keeps its bytes
        return
    if now.st_ino == opened.inode and now.st_size < len(file):
        raise _changed(opened, "cut short")


def check_unchanged(versions: Iterable[FileVersion]) -> None:
    """Raises an error if a file was modified in place. Deleting or replacing it leaves a mapping intact."""
    for each in versions:
        try:
            now = FileVersion.of(each.path)
        except OSError:
            continue
        if now.inode == each.inode and now.stamp != each.stamp:
            raise _changed(each, "cut short" if now.stamp[0] < each.stamp[0] else "written to")


def _changed(version: FileVersion, how: str) -> CheckpointError:
    return CheckpointError(f"{version.path} was {how} while it was being read", "start again once it is whole")
