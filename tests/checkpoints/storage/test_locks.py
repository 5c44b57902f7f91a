"""Who may take a hidden folder: nobody while its writer lives, and anybody once that is killed."""

import errno
import fcntl
import os
import subprocess
import sys

import numpy as np
import pytest

import narrowfloat as nf
from narrowfloat.checkpoints.storage import locks

WRITER = """
import os, sys
from pathlib import Path
from narrowfloat.checkpoints.storage import locks
with locks.try_lock(Path(sys.argv[1])) as is_locked:
    if not os.fork():
        print(is_locked, flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def can_lock(folder):
    with locks.try_lock(folder) as is_locked:
        return is_locked


def test_a_forked_worker_does_not_keep_its_killed_parent_s_lock(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "work"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        assert writer.stdout.readline() == "True\n" and not can_lock(tmp_path / "work")
        writer.kill()
        writer.wait()
        assert can_lock(tmp_path / "work")  # the worker lives until its stdin is closed


def test_a_file_system_that_refuses_locks_is_reported(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(nf.CheckpointError, match=os.strerror(errno.ENOLCK)):
        nf.save(tmp_path / "a.safetensors", {"x": np.ones(2)})
    assert not any(tmp_path.iterdir())
