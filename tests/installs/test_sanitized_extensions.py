"""The Python bindings under the address and undefined-behaviour sanitizers. test_cpu_builds.py does the kernels."""

import os
import sys
import sysconfig

import pytest
from environments import ROOT, Environment, compiling_with, run

pytestmark = pytest.mark.skipif(not os.environ.get("NARROWFLOAT_TEST_BUILDS"), reason="slow; run make test-builds")

FLAGS = "-Werror -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
TESTS = ["arrays/exchange", "backends/cpu/test_cpu_runtime.py", "ops/test_launch_cache.py"]
OVERRUN = """
import numpy as np
from narrowfloat.backends.cpu import _native, machine

too_short = np.lib.stride_tricks.as_strided(np.zeros(2048, np.uint8), (64, 64), (64, 1))
_native.repack(machine.current(), too_short, 64, 64, 4, True, np.empty(2048, np.uint8))
"""


def test_the_bindings(tmp_path):
    run(sys.executable, "-m", "venv", "venv", folder=tmp_path)
    environment = Environment(tmp_path)
    settings = ["cmake.build-type=Sanitized", "install.strip=false", f"build-dir={tmp_path / 'build'}"]
    building = compiling_with("g++") | {"CXXFLAGS": FLAGS}
    environment.install("--no-deps", ROOT, *(f"--config-settings={each}" for each in settings), **building)
    # This lends it the other packages, but not the hook by which an editable install finds its extensions.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    libraries = [run("g++", f"-print-file-name=lib{name}.so", folder=tmp_path).stdout for name in ("asan", "stdc++")]
    variables = {
        "LD_PRELOAD": " ".join(map(str.strip, libraries)),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "PYTHONMALLOC": "malloc",  # so that each object has bounds
    }

    def python(*arguments, **options):
        # GCC 12's sanitizers cannot start where addresses have as many random bits as recent kernels give them.
        preloading = ["env", *(f"{name}={value}" for name, value in variables.items())]
        return environment.run("setarch", "--addr-no-randomize", *preloading, "python", *arguments, **options)

    assert "ERROR: AddressSanitizer: heap-" in python("-c", OVERRUN, status=1).stderr
    # A sanitizer's report ends the process, so it must not go to a file that pytest has captured.
    options = "-q", "--capture=sys", "-p", "no:cacheprovider", "-m", "not triton", "-k", "not many_calling_threads"
    print(python("-m", "pytest", *options, *(ROOT / "tests" / each for each in TESTS)).stdout)
