"""The entry point, which every vLLM process loads."""

import subprocess
import sys
import tomllib
from pathlib import Path


def test_it_imports_nothing_and_survives_an_unknown_vllm():
    project = tomllib.loads((Path(__file__).parents[4] / "pyproject.toml").read_text())["project"]
    code = f"""
import pkgutil, sys, types
sys.modules["vllm"] = types.ModuleType("vllm")
pkgutil.resolve_name({project["entry-points"]["vllm.general_plugins"]["narrowfloat"]!r})()
assert not {{"torch", "narrowfloat.checkpoints"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
