"""Compiles for every target, in a process of its own because this one may have Triton's interpreter on."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import narrowfloat as nf

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
OCP, FNUZ = {"float8_e4m3fn", "float8_e5m2"}, {"float8_e4m3fnuz", "float8_e5m2fnuz"}
BLACKWELL = OCP | {"float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"}
NATIVE = {
    "sm_75": set(),
    "sm_80": set(),
    "sm_89": OCP,
    "sm_90": OCP,
    "sm_100": BLACKWELL,
    "sm_120": BLACKWELL,
    "gfx942": FNUZ,
    "gfx950": OCP,
}


@pytest.mark.parametrize("target", NATIVE)
def test_kernels_compile_and_use_the_conversions_that_exist(target, pytestconfig):
    whole = ["--whole"] * (target in ("sm_80", "sm_100", "gfx942") or pytestconfig.getoption("all_cases"))
    environment = {
        key: value for key, value in os.environ.items() if key not in ("TRITON_INTERPRET", "TRITON_OVERRIDE_ARCH")
    }
    folders = [str(ROOT / "examples"), str(ROOT / "tests" / "triton_functions")]
    environment["PYTHONPATH"] = os.pathsep.join([*folders, os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, HERE / "compile_for.py", target, *whole], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    used = json.loads(done.stdout.splitlines()[-1])
    if target == "sm_80":
        assert used["gemm"] == ["mma.sync"]
    assert {name for name in nf.DTYPES if used[name]} == NATIVE[target]
    assert ("FP8" in used["fp8 x fp8"]) == bool(NATIVE[target])
    assert ("block-scaled" in used["mx x mx"]) == (target in ("sm_100", "sm_120", "gfx950"))
    assert ("block-scaled" in used["nv x nv"]) == (target in ("sm_100", "sm_120"))
