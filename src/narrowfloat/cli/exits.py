"""However a command ends, it prints at most one message and exits with a status that says why."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TextIO

from narrowfloat.cli.display import printable
from narrowfloat.errors import Error

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_FIRST_FAULT = threading.Lock()


class _Exit(BaseException):
    """Carries an exit status and a message. It is not an `Exception`, so that libraries do not catch it."""


def run(command: Callable[[], object]) -> None:
    """Runs `command`. It takes over the signal handlers and standard streams, so the process must exit afterwards."""
    exits: list[_Exit] = []  # an import, or a destructor, may swallow one or raise another error in its place

    def end(status: int, message: str) -> NoReturn:
        exits.append(_Exit(status, message))
        raise exits[0]

    def stdout_failed(error: OSError) -> None:
        if isinstance(error, BrokenPipeError):  # as after `| head`, which needs no message
            end(128 + signal.SIGPIPE, "")
        end(1, f"could not write to standard output: {error.strerror}")

    sys.stdout, sys.stderr = _Stream(sys.stdout, stdout_failed), _Stream(sys.stderr, lambda _: None)
    ctypes.CDLL(None).signal(signal.SIGBUS, _ON_BUS_ERROR)
    handled = [number for number in _SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    try:
        try:
            for number in handled:  # as exceptions, these let a job remove what it has written
                signal.signal(number, lambda number, _: end(128 + number, f"stopped by {signal.Signals(number).name}"))
            command()
        finally:
            sys.stdout.flush()
            for number in handled:  # an exception would now be printed, by whichever exit handler it lands in
                signal.signal(number, signal.SIG_DFL)
    except BaseException as error:
        if exits:
            _exit(*exits[0].args)
        if isinstance(error, Error | OSError):
            _exit(1, str(error))
        if "MemoryError" in type(error).__name__:  # torch has its own, and is not to be imported for it
            _exit(1, f"out of memory: {error}")
        raise


def _exit(status: int, message: str) -> NoReturn:
    if message:
        print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)


def _on_bus_error(_: int) -> None:
    """Exits on SIGBUS, which means that a memory-mapped file was truncated or its disk failed.

    A Python signal handler would never run, because the faulting read never returns. The stack cannot be unwound from
    here, so unfinished output stays on disk as it does after a kill.
    """
    _FIRST_FAULT.acquire()  # each of a kernel's threads may get here
    try:
        os.write(2, b"error: a file was cut short, or its disk failed, while it was being read; check the source\n")
    finally:
        os._exit(1)


_ON_BUS_ERROR = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_bus_error)


class _Stream:
    """A standard stream that reports its first failure to `failed`, and from then on discards what it is given."""

    def __init__(self, stream: TextIO | None, failed: Callable[[OSError], None]) -> None:
        # If the stream is closed, /dev/null takes its descriptor, which a checkpoint's file would otherwise get.
        self._stream, self._failed = stream or Path(os.devnull).open("w"), failed  # noqa: SIM115

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._guarded(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._guarded(self._stream.flush)

    def _guarded(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            self._failed(error)
