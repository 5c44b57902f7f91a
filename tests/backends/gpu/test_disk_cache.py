"""The disk cache of compiled CUDA kernels."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from narrowfloat.backends.gpu.runtime.disk_cache import find_or_build

IMAGE = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return tmp_path / "narrowfloat"


def test_each_description_is_built_once():
    assert [find_or_build("a", lambda: b"first"), find_or_build("b", lambda: b"second")] == [b"first", b"second"]
    assert find_or_build("a", pytest.fail) == b"first"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"x"])
def test_a_damaged_file_is_built_again(folder, damage):
    find_or_build("a", lambda: IMAGE)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert find_or_build("a", lambda: b"again") == find_or_build("a", pytest.fail) == b"again"


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.touch()
    assert find_or_build("a", lambda: IMAGE) == IMAGE


def _build_many(_):
    return all(find_or_build(str(key), lambda: IMAGE) == IMAGE for key in range(30))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_build_at_once_leave_whole_files(folder):
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        assert all(pool.map(_build_many, range(4)))
    assert len(list(folder.iterdir())) == 30
    assert all(find_or_build(str(key), pytest.fail) == IMAGE for key in range(30))
