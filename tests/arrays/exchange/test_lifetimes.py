"""Memory is freed once, after its last user."""

import ctypes
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from handmade import Deleter, Handmade, Opened

import narrowfloat as nf

pytestmark = pytest.mark.parametrize("version", [None, (1, 1)], ids=["legacy", "versioned"])


def watched():
    """An array, and a list that gains an entry when its memory is freed."""
    memory, freed = np.full(8, 0x38, np.uint8), []
    weakref.finalize(memory, freed.append, True)
    return nf.Array.from_bytes(memory, "e4m3fn", (8,)), freed


def test_the_producer_may_go_first(version):
    array, freed = watched()
    tensor = torch.from_dlpack(array.__dlpack__(max_version=version))
    del array
    assert not freed and tensor.float().tolist() == [1] * 8
    del tensor
    assert freed


def test_an_unused_capsule_lets_go_exactly_once(version):
    array = watched()[0]
    before = sys.getrefcount(array.data)
    capsule = array.__dlpack__(max_version=version)
    during = sys.getrefcount(array.data)
    del capsule
    after = sys.getrefcount(array.data)
    assert (during, after) == (before + 1, before)


def test_a_thread_that_python_has_never_seen_may_release(version):
    array, freed = watched()
    deleter, argument = Opened(array.__dlpack__(max_version=version)).take_over()
    del array
    assert not freed
    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    assert libc.pthread_create(ctypes.byref(thread), None, ctypes.c_void_p(deleter), ctypes.c_void_p(argument)) == 0
    libc.pthread_join(thread, None)
    assert freed


def test_a_python_thread_may_release_without_the_gil(version):
    array, freed = watched()
    deleter, argument = Opened(array.__dlpack__(max_version=version)).take_over()
    del array
    Deleter(deleter)(argument)
    assert freed


def test_an_import_is_released_after_its_last_view(version):
    made = Handmade(np.zeros(16), (10, 8, 1), (4, 4), version=version)
    users = [nf.from_dlpack(made.capsule).T]
    users.append(torch.from_dlpack(users[0]))
    del made.capsule, users[0]
    assert made.n_deleted == 0
    thread = threading.Thread(target=users.clear)
    thread.start()
    thread.join()
    assert made.n_deleted == 1


def test_a_null_deleter_is_allowed(version):
    made = Handmade([0x38], (10, 8, 1), (), version=version)
    made.managed.deleter = Deleter()
    assert nf.dequantize(made.capsule) == 1
