"""Hidden folders for unfinished work. Each has a lock, which tells a running writer's from a killed one's."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

UNFINISHED = ".partial"
_LOCK = "lock"


def hidden_beside(path: Path, token: str) -> Path:
    """Returns a hidden sibling of `path`. A long name is shortened to stay within the file system's limit."""
    name = path.name if len(path.name) <= 40 else f"{path.name[:32]}{zlib.crc32(os.fsencode(path.name)):08x}"
    return path.with_name(f".{name}.{token}{UNFINISHED}")


@contextmanager
def try_lock(folder: Path, *, skip_other_users: bool = False) -> Iterator[bool]:
    """Creates `folder` if needed, tries to lock it without waiting, and yields whether that succeeded.

    The lock excludes other threads too. It is released when its process dies, and forked children do not inherit it.
    """
    import filelock  # only commands that write need it

    is_new = is_locked = False
    with suppress(FileExistsError):
        folder.mkdir()
        is_new = True
    with ExitStack() as stack:
        try:
            if is_new or not (folder.is_symlink() or (skip_other_users and folder.stat().st_uid != os.geteuid())):
                stack.enter_context(filelock.FileLock(folder / _LOCK, blocking=False))
                is_locked = True
        except (filelock.Timeout, FileNotFoundError):  # another writer holds the folder, or has just removed it
            pass
        except FileExistsError:  # filelock's own mkdir raises this if the folder is removed just after it looks
            if folder.is_file():
                raise
        except OSError as error:
            if is_new:
                remove(folder)
            if is_new or not isinstance(error, PermissionError):
                raise
        yield is_locked


def empty(folder: Path) -> None:
    """Deletes everything but the lock file from a folder that the caller has locked."""
    for path in list(folder.iterdir()):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != _LOCK:
            path.unlink()


def remove(folder: Path) -> None:
    """Deletes a folder that the caller has locked. If that fails, the next writer to lock it deletes the rest."""
    with suppress(OSError):
        empty(folder)
        (folder / _LOCK).unlink(missing_ok=True)  # last, because another writer may lock the folder from now on
        folder.rmdir()


def remove_if_abandoned(folder: Path, *, skip_other_users: bool = False) -> None:
    with suppress(OSError), try_lock(folder, skip_other_users=skip_other_users) as is_locked:
        if is_locked:
            remove(folder)
