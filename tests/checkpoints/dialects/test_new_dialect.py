"""The manual's example of a dialect, as the only change to a copy of the package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from small_checkpoints import Q, stored, write

import narrowfloat as nf
from narrowfloat.checkpoints import quantize_checkpoint

PAGE = Path(__file__).parents[3] / "docs" / "dialects.md"
PROGRAM = """
import os
from narrowfloat.cli import app
for command in [
    "quantize plain --scheme mxfp4 --dialect acme-two -o quantized",
    "convert quantized --to modelopt -o nvfp4",
    "convert nvfp4 --to acme-two -o converted --max-shard-size 20KB",
    "inspect converted",
]:
    app(command.split(), standalone_mode=False)
os.remove("quantized/config.json")
app(["inspect", "quantized"])
"""


def test_a_dialect_is_one_file(tmp_path):
    for folder in nf.__path__:  # an editable install keeps the extensions apart
        package = shutil.copytree(folder, tmp_path / "narrowfloat", dirs_exist_ok=True)
    example = re.search(r"(?s)## Adding a dialect.*?```python\n(.*?)```", PAGE.read_text())[1]
    (package / "checkpoints" / "dialects" / "acme_two.py").write_text(example)
    known = stored(quantize_checkpoint(write(tmp_path / "plain"), "mxfp4", tmp_path / "known").output)

    # Without `site`, an editable install cannot redirect the import.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = subprocess.run(
        [sys.executable, "-S", "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "files, dialect acme-two" in result.stdout and "as acme-two it lacks a config" in result.stdout
    renamed = {
        name.replace("weight_packed", "codes").replace("weight_scale", "exponents"): known[name] for name in known
    }
    assert Q.replace("weight", "codes") in renamed
    assert stored(tmp_path / "quantized") == stored(tmp_path / "converted") == renamed
