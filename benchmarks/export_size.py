"""The size of an exported model's files over that of its packed weights, and how far its logits move.

    python benchmarks/export_size.py [--schemes nvfp4 fp8_row] [--runtimes onnx executorch] [--activations SCHEME]

The embedding and the head are packed too, so that no large float tensor flatters the ratio. The goal is at most 1.2.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from report import Row, print_table

import narrowfloat.torch as nft

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUFFIXES = {"onnx": ".onnx", "executorch": ".pte"}
RUN = """
import sys
sys.modules["narrowfloat"] = None  # so importing it raises
import numpy as np

path, inputs = sys.argv[1], list(np.load("inputs.npz").values())
if path.endswith(".onnx"):
    sys.modules["torch"] = None
    import onnxruntime
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
else:
    import torch
    from executorch.runtime import Runtime
    program = Runtime.get().load_program(path)
    method, tensors = program.load_method("forward"), [torch.from_numpy(x) for x in inputs]
    outputs = [y.numpy() for y in method.execute(tensors)]
np.savez("outputs.npz", *outputs)
"""


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).logits


def export(model: torch.nn.Module, inputs: tuple[Any, ...], runtime: str, folder: Path, **options: Any) -> Path:
    """Exports a model as any other would be, and returns its main file."""
    path = folder / f"model{SUFFIXES[runtime]}"
    if runtime == "onnx":
        torch.onnx.export(model, inputs, path, verbose=False, **options)
    else:
        from executorch.exir import to_edge

        path.write_bytes(to_edge(torch.export.export(model, inputs, **options)).to_executorch().buffer)
    return path


def run(path: Path, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Runs an exported file in a process that cannot import narrowfloat."""
    np.savez(path.parent / "inputs.npz", *inputs)
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", RUN, path.name], cwd=path.parent, env=environment, check=True)
    return [torch.from_numpy(each) for each in np.load(path.parent / "outputs.npz").values()]


def file_bytes(path: Path) -> int:
    """Includes the file in which ONNX keeps the weights."""
    return sum(each.stat().st_size for each in path.parent.glob(f"{path.name}*"))


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


def measure(
    scheme: str, runtime: str, folder: Path, activations: str | None = None, n_blocks: int | None = None
) -> tuple[int, int, float]:
    """Returns the bytes of the files and of the weights, and the largest error of a logit over the largest logit."""
    options = {"include": ["*embed_tokens", "lm_head"], "activations": activations, "dtype": torch.float32}
    model = Logits(nft.from_pretrained(MODEL, scheme=scheme, **options)).eval()
    model.model.model.layers = model.model.model.layers[:n_blocks]
    tokens = torch.tensor([[504, 3575, 282, 4649, 314, 7042, 30, 378]])
    with torch.no_grad():
        expected = model(tokens)
    path = export(model, (torch.zeros_like(tokens),), runtime, folder)
    error = (run(path, [tokens])[0] - expected).abs().max() / expected.abs().max()
    return file_bytes(path), weight_bytes(model), float(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schemes", nargs="+", default=["nvfp4", "mxfp4", "mxfp6", "fp8_row"])
    parser.add_argument("--runtimes", nargs="+", default=list(SUFFIXES), choices=list(SUFFIXES))
    parser.add_argument("--activations")
    arguments, rows = parser.parse_args(), []
    for scheme in arguments.schemes:
        for runtime in arguments.runtimes:
            with tempfile.TemporaryDirectory() as folder:
                files, weights, error = measure(scheme, runtime, Path(folder), arguments.activations)
            case = f"{runtime}, {scheme}: {files / weights:.3f}x the weights, logits within {error:.1e}"
            marks = {"the weights": weights / 1e6}
            rows.append(Row("export", case, "MB", files / 1e6, goals={"the weights": 1 / 1.2}, marks=marks))
    print_table(rows)


if __name__ == "__main__":
    main()
