"""One 1024x1024 step of FLUX.1's transformer with random weights: memory and speed over bfloat16.

`--device cpu --tiny` runs the same code on a small model, as a check of the script.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from report import Row, print_table

import narrowfloat.torch as nft

TINY = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 64}


def random_model(device: str, tiny: bool) -> Any:
    with torch.device("meta"):
        model = FluxTransformer2DModel(guidance_embeds=True, **(TINY if tiny else {}))
    model = torch.nn.Module.to(model, torch.bfloat16).to_empty(device=device).requires_grad_(False).eval()
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.normal_(std=0.5 * parameter.shape[1] ** -0.5)
        elif name.endswith("linear.bias"):  # gates this large let a wrong block show in the output
            parameter.normal_(std=0.5)
        else:
            parameter.normal_(mean=float(name.endswith(".weight")), std=0.02)
    return model


def random_inputs(model: Any, side: int, n_text: int) -> dict[str, Any]:
    like = {"device": model.device, "dtype": torch.bfloat16}
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(float(side)), torch.arange(float(side)))
    return {
        "hidden_states": torch.randn(1, side * side, model.config.in_channels, **like),
        "encoder_hidden_states": torch.randn(1, n_text, model.config.joint_attention_dim, **like),
        "pooled_projections": torch.randn(1, model.config.pooled_projection_dim, **like),
        "timestep": torch.full((1,), 0.5, **like),
        "guidance": torch.full((1,), 3.5, **like),
        "img_ids": places.to(**like),
        "txt_ids": torch.zeros(n_text, 3, **like),
    }


def quantized(model: Any, scheme: str, **options: Any) -> Any:
    """Returns a quantized copy, which shares the weights that are kept."""
    result = copy.deepcopy(model, {id(each): each for each in model.parameters()})
    nft.quantize_model(result, scheme, **options)
    return result


def gigabytes(model: Any) -> float:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers())) / 1e9


def milliseconds(steps: list[Callable[[], Any]], device: str) -> list[float]:
    """Returns each step's median time. They take turns, so that all see the same clock speed."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(7):
        for step, found in zip(steps, times, strict=True):
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            step()
            torch.get_device_module(device).synchronize()
            found.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(each[2:]) for each in times]


def print_profile(label: str, step: Callable[[], Any], device: str) -> None:
    kind = "CPU" if device == "cpu" else "CUDA"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        step()
        torch.get_device_module(device).synchronize()
    key = "self_cpu_time_total" if device == "cpu" else "self_device_time_total"
    events = sorted(profile.key_averages(), key=lambda event: -getattr(event, key))
    print(f"{label}: {sum(getattr(event, key) for event in events) / 1e3:.1f} ms in kernels")
    for event in events[:8]:
        print(f"  {getattr(event, key) / 1e3:7.2f} ms {event.count:5} x {event.key[:90]}")


def compare(case: str, ours: Any, theirs: Any, inputs: dict[str, Any], goal: float, least: float, options: Any) -> Row:
    """Times a step of both models, after checking that our output is at least `least` dB from the noise."""
    steps = [lambda model=model: model(**inputs).sample for model in (ours, theirs)]
    found, wanted = (step().float() for step in steps)
    sqnr = float(20 * (wanted.norm() / (found - wanted).norm()).log10())
    print(f"{case}: the output's SQNR against bfloat16 is {sqnr:.1f} dB", flush=True)
    if not sqnr >= least:
        raise SystemExit(f"{case}: the output is wrong, since it should have at least {least} dB")
    times = milliseconds(steps, options.device)
    if options.profile:
        for label, step in zip((case, "bfloat16"), steps, strict=True):
            print_profile(label, step, options.device)
    return Row("FLUX.1 step", case, "ms", times[0], {"bfloat16": times[1]}, {"bfloat16": goal})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="use a small model and few tokens")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    options = parser.parse_args()
    model = random_model(options.device, options.tiny)
    inputs = random_inputs(model, *((4, 8) if options.tiny else (64, 512)))

    rows, whole = [], {"bfloat16": gigabytes(model)}
    for case, include, share in (("nvfp4 with modulation", ["modulation"], 0.35), ("nvfp4", [], 0.5)):
        packed = quantized(model, "nvfp4", include=include)
        print(f"{case}: {gigabytes(packed) / gigabytes(model):.3f} of bfloat16's memory")
        rows.append(Row("FLUX.1 weights", case, "GB", gigabytes(packed), whole, {"bfloat16": 1 / share}))
    rows.append(compare("nvfp4, eager", packed, model, inputs, 0.9, 10, options))
    try:
        packed = quantized(model, "fp8_row", activations="fp8_row")
        for each in (packed, model):
            each.compile_repeated_blocks(fullgraph=True, dynamic=False)
        rows.append(compare("fp8_row weights and activations, compiled", packed, model, inputs, 1.2, 18, options))
    finally:
        print_table(rows)


if __name__ == "__main__":
    main()
