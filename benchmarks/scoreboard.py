"""Runs every benchmark of one device, each in a process of its own, and prints their rows as one table.

python benchmarks/scoreboard.py cpu
python benchmarks/scoreboard.py gpu --write    also replaces its tables in docs/reference/scoreboard.md, and the chart
"""

import argparse
import importlib.metadata
import platform
import re
import subprocess
import sys
from pathlib import Path

import chart
from report import HEADS, markdown, parse

import narrowfloat as nf

HERE = Path(__file__).parent
COMMANDS = {
    "cpu": [
        *("cpu.py", "products_cpu.py", "small_calls.py", "exchange.py", "jax_cpu.py", "models_cpu.py"),
        "checkpoint.py --gigabytes 0.8 --repeats 2",
        "checkpoint.py --gigabytes 8 --only quantize convert --schemes nvfp4 --conversions nvfp4:modelopt",
    ],
    "gpu": [
        *("gpu.py", "products_gpu.py", "exchange.py --device cuda", "models_gpu.py", "training_gpu.py"),
        *("diffusion_gpu.py", "serving_gpu.py", "emulation_gpu.py"),
    ],
}
COMMAND_JOBS = (
    "generate_text",
    "model.generate",
    "prompt",
    "first token",
    "memory",
    "FLUX.1 step",
    "FLUX.1 weights",
    "checkpoints",
)
PEERS = {
    "cpu": ["torch", "jax", "ml_dtypes", "torchao", "llama-cpp-python", "transformers", "compressed-tensors"],
    "gpu": ["torch", "triton", "torchao", "humming-kernels", "transformers"],
}


def setting(device: str) -> str:
    """The command, the hardware and the versions."""
    hardware, info = nf.backends_available()[device], Path("/proc/cpuinfo")
    if device == "cpu":
        model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
        hardware = f"{model[1] if model else platform.machine()}, {hardware}"
    versions = [
        f"{name} {each.version}" for name in PEERS[device] for each in importlib.metadata.distributions(name=name)
    ]
    return f"`make bench{'-gpu' * (device == 'gpu')}` on {hardware}, with {', '.join(versions)}."


def write(device: str, rows: list[list[str]]) -> None:
    """Replaces the tables of the device's two sections, and keeps the text around them. Goals stay off the page."""
    sections = chart.sections()
    for title, is_for_commands in zip(chart.TITLES[device.upper()], (True, False), strict=True):
        own = [cells[: len(HEADS) - 1] for cells in rows if (cells[0] in COMMAND_JOBS) == is_for_commands]
        table = markdown(HEADS[:-1], own, aligned=False)
        sections[title] = re.sub(r"(?m)(^\|.*\n)+", table.replace("\\", r"\\"), sections[title], count=1)
    introduction = chart.PAGE.read_text().partition("\n## ")[0]
    chart.PAGE.write_text(introduction + "".join(f"\n## {title}\n\n{text}" for title, text in sections.items()))
    chart.draw()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=COMMANDS)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    rows, failed = [], []
    for command in COMMANDS[options.device]:
        print(f"running {command}", file=sys.stderr)
        done = subprocess.run([sys.executable, *command.split()], cwd=HERE, stdout=subprocess.PIPE, text=True)
        rows += parse(done.stdout)
        failed += [command] * bool(done.returncode)
    jobs = [cells[0] for cells in rows]
    rows.sort(key=lambda cells: jobs.index(cells[0]))

    print(f"{setting(options.device)}\n\n{markdown(HEADS, rows)}")
    verdicts = [verdict for cells in rows for verdict in cells[-1].split("; ") if verdict]
    print(f"{sum(verdict.endswith('met') for verdict in verdicts)} of {len(verdicts)} goals are met.")
    if failed:
        print(f"The table is incomplete, and was not written. These failed: {'; '.join(failed)}", file=sys.stderr)
    elif options.write:
        write(options.device, rows)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
