"""The hidden folder beside the output in which a calibrator keeps its finished work."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from narrowfloat.checkpoints.storage import locks, staging


@contextmanager
def work_folder(output: Path, identity: str, n_bytes: int) -> Iterator[Path]:
    """Locks and yields the folder for the job with this `identity`. A new job needs `n_bytes` free on its disk.

    The folder is deleted on success. After any failure it is kept for the next run, unless it holds no file.
    """
    hidden = staging.hidden_folder(output, identity)
    work = hidden / "calibration"
    try:
        with staging.made(hidden.parent), locks.try_lock(hidden) as is_locked:
            if not is_locked:
                raise staging.busy(output)
            is_done = False
            try:
                work.mkdir(exist_ok=True)
                if not _has_files(work):
                    staging.check_room(output, work, n_bytes)
                yield work
                is_done = True
            finally:
                if is_done or not _has_files(work):
                    locks.remove(hidden)
    except OSError as error:
        if work.exists() and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise  # it may come from reading the model or the text
        remedy = "make room and run it again to carry on" if work.exists() else "nothing was left there"
        raise staging.not_written(output, error, remedy) from error


def _has_files(folder: Path) -> bool:
    return any(path.is_file() for path in folder.rglob("*"))
