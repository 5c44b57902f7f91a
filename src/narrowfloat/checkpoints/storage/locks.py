"""Hidden folders for unfinished work. Each has one owner at a time, so what a killed one left can be told and taken."""

import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

UNFINISHED = ".partial"
_LOCK = "lock"
_OWNERS: dict[Path, object] = {}  # the system's locks do not keep the threads of one process apart


def hidden_beside(path: Path, token: str) -> Path:
    """A long name is shortened, to leave room for the rest within the file system's limit."""
    name = path.name if len(path.name) <= 40 else f"{path.name[:32]}{zlib.crc32(os.fsencode(path.name)):08x}"
    return path.with_name(f".{name}.{token}{UNFINISHED}")


@contextmanager
def try_lock(folder: Path, *, unless_unsure: bool = False) -> Iterator[bool]:
    """Makes `folder` if need be, and yields whether it is now the caller's. A claim ends with its process.

    A folder that was there already is taken even if it is another user's, or cannot be locked; `unless_unsure`.
    """
    key, owner = Path(os.path.realpath(folder)), object()
    try:
        if _OWNERS.setdefault(key, owner) is not owner or folder.is_symlink():
            yield False
            return
        is_new = _make(folder)
        is_trusted = is_new or not unless_unsure
        if (lock := _open_lock(folder, is_new, is_trusted)) is None:
            yield False
            return
        with lock:
            yield _lock(lock.fileno(), folder / _LOCK, without_locks=is_trusted)
    finally:
        if _OWNERS.get(key) is owner:
            del _OWNERS[key]


def _make(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _open_lock(folder: Path, is_new: bool, is_trusted: bool) -> BinaryIO | None:
    try:
        return (folder / _LOCK).open("ab") if is_trusted or folder.stat().st_uid == os.geteuid() else None
    except FileNotFoundError:  # another process has just removed it
        return None
    except OSError as error:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        elif isinstance(error, PermissionError):
            return None
        raise


def _lock(descriptor: int, path: Path, without_locks: bool) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock's, this is not left to forked workers
        return os.path.samestat(os.fstat(descriptor), path.stat())  # its last owner may have removed it meanwhile
    except (BlockingIOError, PermissionError, FileNotFoundError):
        return False
    except OSError:
        return without_locks


def empty(folder: Path) -> None:
    """Removes the work in a folder that the caller has claimed."""
    for path in list(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != _LOCK:
            path.unlink()


def remove(folder: Path) -> None:
    """Removes a folder that the caller has claimed, as far as it can. Its next owner removes the rest."""
    with suppress(OSError):
        empty(folder)
        (folder / _LOCK).unlink()  # last, since another may claim the folder from now on
        folder.rmdir()


def remove_if_abandoned(folder: Path, *, unless_unsure: bool = False) -> None:
    with suppress(OSError), try_lock(folder, unless_unsure=unless_unsure) as is_ours:
        if is_ours:
            remove(folder)
