"""Adds the example dialect, acme.py, to a copy of the package, changing nothing but the registry."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from small_checkpoints import Q, stored, write

import narrowfloat as nf
from narrowfloat.checkpoints import quantize_checkpoint

REGISTRATION = """
from narrowfloat.checkpoints.dialects import acme
DIALECTS["acme"] = Dialect(acme, acme.Encoder)
"""
PROGRAM = """
import os
from narrowfloat.cli import app
for command in [
    "quantize plain --scheme mxfp4 --dialect acme -o quantized",
    "convert quantized --to modelopt -o nvfp4",
    "convert nvfp4 --to acme -o converted --max-shard-size 20KB",
    "inspect converted",
]:
    app(command.split(), standalone_mode=False)
os.remove("quantized/config.json")
app(["inspect", "quantized"])
"""


def test_a_dialect_is_one_file_and_a_registry_entry(tmp_path):
    for folder in nf.__path__:  # an editable install keeps the extensions apart
        package = shutil.copytree(folder, tmp_path / "narrowfloat", dirs_exist_ok=True)
    dialects = package / "checkpoints" / "dialects"
    shutil.copy(Path(__file__).with_name("acme.py"), dialects)
    with (dialects / "__init__.py").open("a") as registry:
        registry.write(REGISTRATION)
    known = stored(quantize_checkpoint(write(tmp_path / "plain"), "mxfp4", tmp_path / "known").output)

    # Without `site`, an editable install cannot redirect the import.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = subprocess.run(
        [sys.executable, "-S", "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "files, dialect acme" in result.stdout and "as acme it lacks a config" in result.stdout
    renamed = {
        name.replace("weight_packed", "codes").replace("weight_scale", "exponents"): known[name] for name in known
    }
    assert Q.replace("weight", "codes") in renamed
    assert stored(tmp_path / "quantized") == stored(tmp_path / "converted") == renamed
