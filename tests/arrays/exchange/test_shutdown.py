"""Capsules that are released while or after an interpreter ends. It needs no torch, so it runs on every Python."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.parametrize("version", [None, (1, 1)], ids=["legacy", "versioned"])

PRELUDE = """
import ctypes, os, sys, threading, time
import numpy as np
import narrowfloat as nf
from handmade import Deleter, Opened

def export(array=nf.cast([1, 2], "e5m2")):
    return array.__dlpack__(max_version={version})

class Loud(np.ndarray):
    def __del__(self, write=os.write):
        write(1, b"freed ")

def array_in(memory):
    return nf.Array(memory(2, np.uint8), nf.float8_e5m2, (2,))
"""


def run_silently(script, version):
    command = [sys.executable, "-c", PRELUDE.format(version=version) + script]
    done = subprocess.run(command, capture_output=True, cwd=Path(__file__).parent, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout


AT_EXIT = """
sys.unused, sys.imported = export(array_in(Loud)), nf.from_dlpack(export(array_in(Loud)))

# The C library calls this deleter after Python has ended.
deleter, argument = map(ctypes.c_void_p, Opened(export()).take_over())
assert ctypes.CDLL(None)["__cxa_atexit"](deleter, argument, None) == 0

def churn():
    while True:
        deleter, argument = Opened(export()).take_over()
        Deleter(deleter)(argument)
        started.set()

started = threading.Event()
threading.Thread(target=churn, daemon=True).start()
started.wait()
"""


def test_capsules_may_be_alive_at_exit(version):
    assert run_silently(AT_EXIT, version) == b"freed freed "


DURING_SHUTDOWN = """
class Slow(np.ndarray):
    def __del__(self, sleep=time.sleep):
        started.set()
        while True:
            sleep(0.01)  # gives up the GIL, as freeing a torch tensor or a mapped file does

class SlowToFinalize:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

os.slow = SlowToFinalize()
for use in (lambda capsule: None, nf.from_dlpack):
    started = threading.Event()
    threading.Thread(target=lambda: use(export(array_in(Slow))), daemon=True).start()
    started.wait()
"""


def test_a_daemon_thread_may_be_releasing_at_exit(version):
    run_silently(DURING_SHUTDOWN, version)


AFTER_A_SUBINTERPRETER = """
interpreters = __import__("_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters")
interpreters.destroy(interpreters.create())  # from now on, PyGILState_Check always says yes
deleter, argument = Opened(export(array_in(Loud))).take_over()
Deleter(deleter)(argument)
"""


def test_the_gil_is_taken_in_a_process_that_has_had_a_subinterpreter(version):
    assert run_silently(AFTER_A_SUBINTERPRETER, version) == b"freed "
