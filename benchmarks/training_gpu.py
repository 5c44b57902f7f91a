"""`TrainingLinear`, forward and backward, against bfloat16 and torchao's compiled float8.

    python benchmarks/training_gpu.py
    python benchmarks/training_gpu.py --only fp8_row --profile

Inputs and weights are bfloat16, there is no bias, and both gradients are computed. Times are medians of CUDA graph
replays. The layers are timed in one order and then in the other, because the clock drops as the GPU warms up.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
from report import Row, markdown, print_table
from timing_gpu import seconds_per_call
from torch import Tensor, nn

import narrowfloat.torch as nft

ERRORS = {"fp8_row": 0.05, "fp8_block": 0.05, "mxfp8": 0.05, "mxfp4": 0.3, "nvfp4": 0.3}  # at most, against bfloat16
GOALS = {
    "fp8_row": {"bfloat16": 1.35, "torchao": 0.97},
    "mxfp8": {"bfloat16": 0.85},
    "nvfp4": {"bfloat16": 0.8},
    "mxfp4": {"bfloat16": 1.1},
}
Step = Callable[[], tuple[Tensor, ...]]


def step(layer: nn.Module, x: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    x = x.detach().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, (x, *layer.parameters()), gradient)


def ours(plain: nn.Module, scheme: str) -> nn.Module:
    nft.convert_for_training(layer := copy.deepcopy(plain), scheme)
    return layer


def torchao(plain: nn.Module) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layer = convert_to_float8_training(copy.deepcopy(plain), config=Float8LinearConfig.from_recipe_name("rowwise"))
    return torch.compile(layer, fullgraph=True)


def check(name: str, found: tuple[Tensor, ...], expected: tuple[Tensor, ...], most: float) -> None:
    errors = [((a.float() - b).norm() / b.float().norm()).item() for a, b in zip(found, expected, strict=True)]
    print(f"{name}: relative errors of the output and the gradients", *(f"{each:.4f}" for each in errors), flush=True)
    if not all(0.01 < error < most for error in errors):  # any less, and nothing was quantized
        raise SystemExit(f"{name} is wrong")


def milliseconds(steps: dict[str, Step]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in steps}
    for name in [*steps, *reversed(steps)]:
        times[name].append(1e3 * seconds_per_call(lambda _, name=name: steps[name](), [None], replays=3))
    return {name: statistics.mean(each) for name, each in times.items()}


def profile(name: str, run: Step, repeats: int = 3) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
    kernels = sorted(trace.key_averages(), key=lambda event: -event.self_device_time_total)[:10]
    rows = [
        [event.key[:70], f"{event.count / repeats:g}", f"{event.self_device_time_total / repeats:.0f}"]
        for event in kernels
        if event.self_device_time_total
    ]
    print(markdown([f"kernel of {name}", "calls a step", "microseconds"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=ERRORS)
    parser.add_argument("--shape", default="16384x8192x8192", help="tokens x outputs x inputs")
    parser.add_argument("--profile", action="store_true", help="also print where each scheme's time goes")
    arguments = parser.parse_args()
    m, n, k = map(int, arguments.shape.split("x"))
    torch.manual_seed(0)
    x, gradient = (torch.randn(m, size, device="cuda", dtype=torch.bfloat16) for size in (k, n))
    plain = nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16)
    expected = step(plain, x, gradient)

    for scheme in arguments.only or ERRORS:
        layers = {scheme: ours(plain, scheme)} | ({"torchao": torchao(plain)} if scheme == "fp8_row" else {})
        steps = {name: partial(step, layer, x, gradient) for name, layer in (layers | {"bfloat16": plain}).items()}
        for name in layers:
            check(name, steps[name](), expected, ERRORS[scheme])
        times = milliseconds(steps)
        rates = {name: 6e-9 * m * n * k / time for name, time in times.items()}
        goals = GOALS.get(scheme, {})
        print_table([Row("training", f"{scheme} {arguments.shape}", "TFLOP/s", rates.pop(scheme), rates, goals)])
        for name in layers if arguments.profile else ():
            profile(name, steps[name])


if __name__ == "__main__":
    main()
