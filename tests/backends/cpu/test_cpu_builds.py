"""Builds of the kernels other than the installed one, each compared with the reference."""

import os
import platform
import shutil
import subprocess
from functools import cache

import pytest
from cpu_cases import Check, random_check
from cpu_gemm_cases import check_of, random_gemm
from cpu_replay import build, replaying

from narrowfloat.backends import cpu

on_request = pytest.mark.skipif(
    not os.environ.get("NARROWFLOAT_TEST_BUILDS"), reason="a slow build; set NARROWFLOAT_TEST_BUILDS=1"
)


def need(*tools: str) -> None:
    missing = [tool for tool in tools if not shutil.which(tool)]
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)}")


@cache
def checks() -> list[Check]:
    """The last of each kind are large enough for threads."""
    calls = [random_check(seed) for seed in range(1000)] + [random_check(seed, 400_000) for seed in range(1000, 1040)]
    gemms = [random_gemm(seed, 10_000 if seed < 300 else 400_000) for seed in range(312)]
    return calls + [check_of(gemm) for gemm in gemms]


def compare(command: list, targets: tuple[str, ...], step: int = 1) -> None:
    for target in targets:
        with replaying(command, target, n_threads=3):
            for check in checks()[::step]:
                check()


@pytest.mark.skipif(platform.machine() in ("aarch64", "arm64"), reason="the other tests run NEON natively here")
def test_aarch64_under_qemu(tmp_path, pytestconfig):
    need("cmake", "aarch64-linux-gnu-g++", "qemu-aarch64")
    program = build(tmp_path, "aarch64-linux-gnu-g++", "-O3 -static", processor="aarch64")
    compare(["qemu-aarch64", program], ("neon",))
    compare(["qemu-aarch64", program], ("baseline",), step=1 if pytestconfig.getoption("all_cases") else 8)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads ELF symbols")
def test_targets_share_no_code(tmp_path):
    """The linker keeps one copy of a function that several targets define, perhaps one that this machine cannot run.

    Without optimization nothing is inlined away, so every such function shows.
    """
    need("cmake", "g++", "nm")
    objects = list(build(tmp_path, "g++", "-O0").parent.glob("core/CMakeFiles/kernels_*.dir/**/*.o"))
    assert len(objects) >= 2
    definers: dict[str, set[str]] = {}
    for path in objects:
        for line in subprocess.check_output(["nm", "--defined-only", "--extern-only", path], text=True).splitlines():
            _, kind, name = line.split()
            if kind in "TW":
                definers.setdefault(name, set()).add(str(path))
    assert definers
    assert not [
        name for name in definers if not any(f"{len(t)}{t}" in name for t in ("baseline", "avx2", "avx512", "neon"))
    ]


@on_request
def test_clang(tmp_path):
    need("cmake", "clang++")
    compare([build(tmp_path, "clang++", "-O3")], cpu.targets())


@on_request
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_sanitizers(tmp_path, monkeypatch, sanitizers):
    # GCC 13's substitute stack is not aligned for AVX-512's vectors.
    monkeypatch.setenv("ASAN_OPTIONS", "detect_stack_use_after_return=0")
    need("cmake", "g++", "setarch")
    program = build(tmp_path, "g++", f"-O1 -g1 -fsanitize={sanitizers} -fno-sanitize-recover=all")
    # GCC 12's sanitizers cannot start where addresses have as many random bits as recent kernels give them.
    compare(["setarch", "--addr-no-randomize", program], cpu.targets())
