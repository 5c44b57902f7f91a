"""Quantization error on a real model: the inputs of its linear layers, and their weights. Nothing is timed."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowfloat as nf

# The other projections (k_proj, v_proj, up_proj) have the same input as one of these.
INPUTS = {"q_proj": "q, k, v", "o_proj": "o", "gate_proj": "gate, up", "down_proj": "down"}
FOUR_BITS = {
    "mxfp4": nf.mxfp4,
    "amxfp4": nf.amxfp4,
    "nvfp4": nf.nvfp4,
    "one e5m2 scale": replace(nf.amxfp4, signed_scales=False),  # tells what the second scale adds
}


def capture(name: str, text: str, n_tokens: int) -> tuple[dict[str, list[np.ndarray]], list[np.ndarray]]:
    """The input [tokens, K] of each decoder layer's projections, by kind, and all their weights."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(text.split()), return_tensors="pt").input_ids[:, :n_tokens]
    inputs, weights = defaultdict(list), []
    for path, module in model.base_model.named_modules():
        if isinstance(module, torch.nn.Linear):
            weights.append(module.weight.detach().numpy())
            if kind := INPUTS.get(path.rpartition(".")[2]):
                module.register_forward_pre_hook(lambda _, x, kind=kind: inputs[kind].append(x[0][0].numpy().copy()))
    with torch.no_grad():
        model.base_model(tokens)
    return {**inputs, "all": [x for group in inputs.values() for x in group]}, weights


def energy(x: np.ndarray) -> float:
    return float(np.square(x).sum(dtype=np.float64))


def measure(tensors: list[np.ndarray], scheme: nf.Scheme, **options: Any) -> tuple[np.ndarray, np.ndarray, float]:
    """Each tensor's energy and that of its error, and the bits stored per value."""
    errors, n_bytes = [], 0
    for x in tensors:
        q = nf.quantize(x, scheme, **options)
        errors.append(energy(nf.dequantize(q) - x))
        n_bytes += q.nbytes
    return np.array([energy(x) for x in tensors]), np.array(errors), 8 * n_bytes / sum(x.size for x in tensors)


def pooled(signal: np.ndarray, error: np.ndarray) -> str:
    return f"{10 * np.log10(signal.sum() / error.sum()):.2f}"


def median(signal: np.ndarray, error: np.ndarray) -> str:
    return f"{np.median(10 * np.log10(signal / error)):.2f}"


def lopsidedness(x: np.ndarray) -> np.ndarray:
    """For each block of 32, its larger extreme over its smaller one; infinite if it has one sign only."""
    blocks = x.reshape(-1, 32)
    sides = np.maximum([blocks.max(1), -blocks.min(1)], 0)
    with np.errstate(divide="ignore"):
        return sides.max(0) / np.abs(sides.min(0))


def skewness(x: np.ndarray) -> float:
    centred = x.astype(np.float64) - x.mean()
    return float(np.mean(centred * centred * centred) / centred.std() ** 3)


def skew_row(kind: str, tensors: list[np.ndarray]) -> list[str]:
    ratios = np.concatenate([lopsidedness(x) for x in tensors])
    first_token = sum(energy(x[0]) for x in tensors) / sum(map(energy, tensors))
    median_skewness = np.median([abs(skewness(x)) for x in tensors])
    return [
        kind,
        f"{median_skewness:.2f}",
        f"{np.median(ratios):.2f}",
        f"{np.mean(ratios > 2):.0%}",
        f"{first_token:.0%}",
    ]


def activation_row(kind: str, tensors: list[np.ndarray], transform: str | None) -> list[str]:
    results = {name: measure(tensors, scheme, transform=transform)[:2] for name, scheme in FOUR_BITS.items()}
    wins = [f"{np.sum(results['amxfp4'][1] < results[rival][1])} of {len(tensors)}" for rival in ("mxfp4", "nvfp4")]
    return [kind, *(f"{pooled(*result)} / {median(*result)}" for result in results.values()), *wins]


def weight_row(weights: list[np.ndarray], scheme: nf.Scheme) -> list[str]:
    results = {rule: measure(weights, scheme, scale_rule=rule) for rule in scheme.rules}
    default, *others = (f"`{rule}` {pooled(signal, error)}" for rule, (signal, error, _) in results.items())
    return [f"`{scheme}`", f"{results[scheme.default_rule][2]:.2f}", default, ", ".join(others)]


def print_markdown(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with Llama's layer names")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--tokens", type=int, default=512)
    arguments = parser.parse_args()
    inputs, weights = capture(arguments.model, arguments.text.read_text(), arguments.tokens)

    normal = [np.random.default_rng(0).standard_normal((512, 576), np.float32)]
    print_markdown(
        "Skew of the inputs",
        ["input of", "median abs. skewness", "median block ratio", "blocks over 2", "first token's energy"],
        (skew_row(kind, tensors) for kind, tensors in {**inputs, "normal noise": normal}.items()),
    )
    for transform in (None, "hadamard"):
        print_markdown(
            f"SQNR of the inputs in dB, pooled / median, with transform={transform!r}",
            ["input of", *FOUR_BITS, "amxfp4 beats mxfp4", "beats nvfp4"],
            (activation_row(kind, tensors, transform) for kind, tensors in inputs.items()),
        )
    print_markdown(
        f"Pooled SQNR of {len(weights)} weights in dB",
        ["scheme", "bits per value", "default rule", "other rules"],
        (weight_row(weights, scheme) for scheme in nf.SCHEMES.values()),
    )


if __name__ == "__main__":
    main()
