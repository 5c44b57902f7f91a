"""Atomic writes: an output is built in a hidden folder and then renamed into place."""

import errno
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

from narrowfloat.checkpoints.storage import locks
from narrowfloat.errors import CheckpointError, Error

UNFINISHED = locks.UNFINISHED
_IDENTITY_DIGITS = 12


def check_unused(output: Path) -> None:
    """Refuses an output that exists, unless it is an empty folder that a rename can replace."""
    if output.suffix in (".safetensors", ".gguf"):
        raise CheckpointError(f"{output} names a file, but the output is a folder, with the weights and a config.json")
    if not _is_unused(output):
        _remove_stale_folders(output.resolve())  # a job may have been killed just after its final rename
        raise CheckpointError(f"{output} already exists", "remove it, or choose another output")
    if output.exists() and (output.samefile(Path.cwd()) or os.path.ismount(output)):
        raise CheckpointError(f"{output} is the working folder or a mount point", "name a new folder inside it")


def check_outside(output: Path, source: Path) -> None:
    """Refuses an output in the source's folder."""
    if any(folder.exists() and folder.samefile(source) for folder in (output, *output.resolve().parents)):
        raise CheckpointError(
            f"{output} is inside the source, {source}, which is never changed", "choose another output"
        )


def check_room(output: Path, folder: Path, n_bytes: int) -> None:
    if n_bytes > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"it needs {n_bytes:,} more bytes and its disk has {free:,} free", str(output))


def hidden_folder(output: Path, identity: str) -> Path:
    """Returns the folder for a job's unfinished work. If it is abandoned, it is deleted once `output` exists."""
    return locks.hidden_beside(output.resolve(), identity[:_IDENTITY_DIGITS])


@contextmanager
def staged(output: Path, identity: str) -> Iterator[tuple[Path, Path]]:
    """Yields a hidden folder that is renamed to `output` on success, and a second folder for scratch files.

    If the job is interrupted, both are kept so that the next job with this `identity` can resume, except for files
    that end in `UNFINISHED`. They are deleted if no shard was finished, or if the job raised one of our own errors,
    which a second run would raise again.
    """
    target = output.resolve()
    staging = hidden_folder(output, identity)
    result, scratch = staging / "result", staging / "scratch"
    try:
        with made(target.parent), locks.try_lock(staging) as is_locked:
            if not is_locked:
                raise busy(output)
            is_kept = False
            try:
                for folder in (result, scratch):
                    folder.mkdir(exist_ok=True)
                _remove_unfinished(scratch)
                yield result, scratch
                for path in result.rglob("*"):  # otherwise a power cut could leave incomplete files in `output`
                    sync(path)
                result.rename(target)  # fails if anything was put there meanwhile
            except BaseException as error:
                is_kept = not isinstance(error, Error) and any(scratch.glob("*.json")) and _is_unused(target)
                _remove_unfinished(scratch)
                raise
            finally:
                if not is_kept:
                    locks.remove(staging)
    except OSError as error:
        remedy = "run it again to carry on from the finished shards" if result.exists() else "nothing was left there"
        raise not_written(output, error, remedy) from error
    _remove_stale_folders(target)


def _remove_stale_folders(target: Path) -> None:
    """Deletes the staging folders of interrupted jobs, which cannot be resumed now that `target` exists."""
    with suppress(OSError, ValueError):  # the root has no name
        before, _, after = locks.hidden_beside(target, "\0").name.partition("\0")
        for staging in list(target.parent.glob(glob.escape(before) + "[0-9a-f]" * _IDENTITY_DIGITS + after)):
            locks.remove_if_abandoned(staging)


def _remove_unfinished(scratch: Path) -> None:
    for path in scratch.glob(f"*{UNFINISHED}"):
        path.unlink(missing_ok=True)


def _is_unused(output: Path) -> bool:
    return not output.exists() or (output.is_dir() and not any(output.iterdir()))


@contextmanager
def made(folder: Path) -> Iterator[None]:
    """Creates `folder` and its parents. On exit, it deletes those that it created if they are still empty."""
    new = list(takewhile(lambda each: not each.exists(), (folder, *folder.parents)))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for each in new:
            with suppress(OSError):
                each.rmdir()


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` on success. Readers of the old file keep its contents.

    A symbolic link is replaced, not followed, because in the Hub's cache it leads to a file that others share.
    """
    try:
        with _scratch_beside(path) as scratch:
            yield (staging := scratch / "new")
            sync(staging)
            if path.is_file():
                shutil.copymode(path, staging)
            staging.replace(path)
    except OSError as error:
        raise not_written(path, error, "nothing there was changed") from error


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """Locks the first free numbered folder. Numbering lets us find stale folders without listing the parent."""
    folders = (locks.hidden_beside(path, str(number)) for number in count())
    for folder in folders:
        with locks.try_lock(folder, skip_other_users=True) as is_locked:
            if is_locked:
                try:
                    locks.empty(folder)
                    yield folder
                finally:
                    locks.remove(folder)
                break
    for folder in takewhile(os.path.exists, folders):
        locks.remove_if_abandoned(folder, skip_other_users=True)


def busy(output: Path) -> CheckpointError:
    return CheckpointError(f"another process is writing {output}", "wait for it, or stop it")


def not_written(output: Path, error: OSError, remedy: str) -> CheckpointError:
    return CheckpointError(f"could not write {output}: {error.strerror or error}", remedy)


def sync(path: Path) -> None:
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
