"""Builds csrc/ into a program (replay.cpp), and sends it the back end's calls in place of the extension."""

import enum
import struct
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from narrowfloat.backends import cpu

SOURCES = Path(__file__).parents[3] / "csrc"
OPERATIONS = ["encode", "decode", "repack", "tensor_scales", "quantize", "dequantize", "multiply"]


def build(folder: Path, compiler: str, flags: str, processor: str | None = None) -> Path:
    """Builds with the project's own CMakeLists.txt, and fails on a warning."""
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18...3.31)\n"
        "project(replay LANGUAGES CXX)\n"
        "set(CMAKE_CXX_STANDARD 17)\n"
        f'add_subdirectory("{SOURCES.parent}" core)\n'
        f'add_executable(replay "{Path(__file__).with_name("replay.cpp")}")\n'
        "target_link_libraries(replay narrowfloat_core)\n"
    )
    options = [f"-DCMAKE_CXX_COMPILER={compiler}", f"-DCMAKE_CXX_FLAGS=-Werror {flags}"]
    if processor:
        options += ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_SYSTEM_PROCESSOR={processor}"]
    for arguments in (
        ["-S", folder, "-B", folder / "build", *options],
        ["--build", folder / "build", "--parallel", "2"],
    ):
        result = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    return folder / "build" / "replay"


@contextmanager
def replaying(command: Sequence[str | Path], target: str, n_threads: int) -> Iterator[None]:
    """Inside, the CPU back end runs its kernels in that program. The program's complaints go to standard error."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(operation: str, _machine: object, *arguments: object) -> None:
            if operation == "quantize":
                outputs = [buffer for task in arguments[-1] for buffer in task[-2:]]
            else:
                outputs = [arguments[-1]]
            for out in outputs:
                out.view(np.uint8).fill(0xA5)  # so that a byte that nothing writes is seen
            fields = list(_fields((operation, target, n_threads, *arguments)))
            process.stdin.write(_number(len(fields)) + b"".join(_number(len(field)) + field for field in fields))
            process.stdin.flush()
            for out in outputs:
                assert process.stdout.readinto(out.view(np.uint8)) == out.nbytes, "the program stopped"

        def name_path(*arguments: object) -> str:
            name = np.empty(100, np.uint8)
            call("name_path", *arguments, name)
            return name.tobytes().partition(b"\0")[0].decode()

        with mock.patch.multiple(
            cpu._native, name_path=name_path, **{name: partial(call, name) for name in OPERATIONS}
        ):
            yield
    assert process.returncode == 0


def _number(value: int) -> bytes:
    return struct.pack("<q", value)


def _fields(argument: object) -> Iterator[bytes]:
    if isinstance(argument, list | tuple):
        if isinstance(argument, list):
            yield _number(len(argument))
        for item in argument:
            yield from _fields(item)
    elif isinstance(argument, np.ndarray):
        yield argument.tobytes()
    elif isinstance(argument, str):
        yield argument.encode()
    elif isinstance(argument, int | enum.Enum):
        yield _number(getattr(argument, "value", argument))
    else:
        yield b"" if argument is None else bytes(argument)
