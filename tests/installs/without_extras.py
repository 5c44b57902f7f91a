"""Tries each feature that needs an extra as if none were installed, and prints what the user would see, as JSON."""

import contextlib
import io
import json
import sys
from pathlib import Path

ABSENT = "torch triton jax cupy torchao transformers peft matplotlib flatbuffers safetensors".split()  # noqa: SIM905


class Absent:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name in ABSENT:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


sys.meta_path.insert(0, Absent)

import numpy as np  # noqa: E402

import narrowfloat as nf  # noqa: E402
from narrowfloat.cli import main  # noqa: E402


class OnAGpu:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **_):
        raise AssertionError("it was asked for memory that nothing here can use")


def outcome(feature):
    """Any exception but narrowfloat's own ends the program."""
    if not feature.startswith("narrowfloat "):
        try:
            exec(feature, {"nf": nf, "q": q, "a": q.elements, "x": x, "OnAGpu": OnAGpu})
        except nf.Error as error:
            return str(error)
        return ""
    sys.argv, errors = feature.split(), io.StringIO()
    with contextlib.redirect_stderr(errors), contextlib.redirect_stdout(io.StringIO()):
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                return errors.getvalue()
    return ""


x = np.ones((32, 32), np.float32)
q = nf.quantize(x, "mxfp4")
nf.save("q.safetensors", {"q": q})
Path("text").write_text("Some words.")
print(json.dumps({feature: outcome(feature) for feature in sys.argv[1:]}))
