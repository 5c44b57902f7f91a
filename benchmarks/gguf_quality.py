"""Compares a calibrated NVFP4 GGUF with llama.cpp's IQ4_XS, by llama.cpp's own KL divergence tool.

    python convert_hf_to_gguf.py MODEL --outtype f32 --outfile original.gguf      # llama.cpp's converter
    python benchmarks/gguf_quality.py MODEL original.gguf --text held_out.txt --imatrix-text other.txt --work folder

llama-imatrix, llama-quantize and llama-perplexity must be on the PATH. llama.cpp's results are kept in the work
folder, and a second run reuses them. The exit status is 1 unless ours has the lower KL at up to 1.05 times the size.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the original model, or with --calibrated an output of `quantize --calibrate`")
    parser.add_argument("original", type=Path, help="the unquantized model as a GGUF file")
    parser.add_argument("--calibrated", action="store_true", help="convert the model, which gives the same tensors")
    parser.add_argument("--text", type=Path, required=True, help="the text to measure on")
    parser.add_argument("--imatrix-text", type=Path, required=True, help="the text for the importance matrix")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model and these texts alone")
    parser.add_argument("--windows", type=int, default=16, help="how many windows of 512 tokens to measure on")
    parser.add_argument("--imatrix-windows", type=int, default=24)
    parser.add_argument("--threads", type=int, default=2)
    return parser.parse_args()


def run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def once(log: Path, *command: object) -> str:
    """Runs a command, unless `log` has its output from an earlier run."""
    if not log.exists():
        log.write_text(run(*command))
    return log.read_text()


def main() -> int:
    args = parse_arguments()
    work = args.work / f"{args.imatrix_windows}-{args.windows}"
    work.mkdir(parents=True, exist_ok=True)
    imatrix, theirs, logits, ours = (work / name for name in ("imatrix.gguf", "iq4_xs.gguf", "logits.bin", "ours"))
    common = "-c", 512, "-b", 512, "-t", args.threads
    options = "-f", args.imatrix_text, "--chunks", args.imatrix_windows, "--no-ppl", "-o", imatrix
    once(work / "imatrix.log", "llama-imatrix", "-m", args.original, *common, *options)
    once(work / "quantize.log", "llama-quantize", "--imatrix", imatrix, args.original, theirs, "IQ4_XS", args.threads)
    measure = "llama-perplexity", *common, "-f", args.text, "--chunks", args.windows, "--kl-divergence-base", logits
    once(work / "original.log", *measure, "-m", args.original)
    their_log = once(work / "iq4_xs.log", *measure, "--kl-divergence", "-m", theirs)

    shutil.rmtree(ours, ignore_errors=True)
    if args.calibrated:
        convert_checkpoint(args.model, "gguf", ours, requantize=True)
    else:
        quantize_checkpoint(args.model, "nvfp4", ours, dialect="gguf", calibrate=True)
    our_log = run(*measure, "--kl-divergence", "-m", ours / "model.gguf")

    rows = []
    for name, path, log in (
        ("IQ4_XS, imatrix", theirs, their_log),
        ("NVFP4, calibrated", ours / "model.gguf", our_log),
    ):
        ((kl, error),) = re.findall(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", log)
        rows.append((float(kl), path.stat().st_size))
        print(f"{name:18} KL {float(kl):.4f} ± {float(error):.4f}  {path.stat().st_size / 1e6:.1f} MB")
    (their_kl, their_size), (our_kl, our_size) = rows
    return int(our_kl >= their_kl or our_size > 1.05 * their_size)


if __name__ == "__main__":
    sys.exit(main())
