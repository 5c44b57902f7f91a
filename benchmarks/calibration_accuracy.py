"""The KL of calibrated checkpoints from the original model, beside nearest rounding and llm-compressor's GPTQ.

Each row quantizes the model, loads the written checkpoint in stock transformers, and runs it in float32 on held-out
prose and code. The results are saved after every row, and a later run with the same --output skips finished rows.
docs/accuracy.md gives the method, and calibration_report.py puts the results there.
"""

import argparse
import gc
import hashlib
import json
import multiprocessing
import os
import shutil
import sys
import sysconfig
import tempfile
import time
import traceback
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import calibration_peer
from calibration_report import TEXTS, accuracy_tables

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
EVALUATION_BATCH = 8


@dataclass(frozen=True)
class Method:
    """One row. `tool` is "calibrated" or "nearest" for ours, and "peer" for llm-compressor."""

    tool: str
    label: str
    scheme: str
    activations: bool = False
    bits: float | None = None
    observer: str | None = None


IMATRIX = "nvfp4_expanded_imatrix"
STANDARD = {
    "bits-5.5": Method("calibrated", "`--bits 5.5`", "nvfp4", bits=5.5),
    "w4a4": Method("calibrated", "NVFP4 W4A4", "nvfp4", activations=True),
    "nvfp4": Method("calibrated", "NVFP4", "nvfp4"),
    "mxfp4": Method("calibrated", "MXFP4", "mxfp4"),
    "w4a4-nearest": Method("nearest", "NVFP4 W4A4", "nvfp4", activations=True),
    "nvfp4-nearest": Method("nearest", "NVFP4", "nvfp4"),
    "mxfp4-nearest": Method("nearest", "MXFP4", "mxfp4"),
    "fp8-nearest": Method("nearest", "FP8", "fp8_row"),
    "w4a4-peer": Method("peer", "NVFP4 W4A4", "NVFP4", activations=True, observer=IMATRIX),
    "nvfp4-peer": Method("peer", "NVFP4", "NVFP4A16", observer=IMATRIX),
    "mxfp4-peer": Method("peer", "MXFP4", "MXFP4A16"),
    "mxfp4-peer-imatrix": Method("peer", "MXFP4", "MXFP4A16", observer="imatrix_mse"),
}
METHODS = STANDARD | {
    "bits-5": Method("calibrated", "`--bits 5`", "nvfp4", bits=5),
    "bits-6.5": Method("calibrated", "`--bits 6.5`", "nvfp4", bits=6.5),
    "nvfp4-peer-default": Method("peer", "NVFP4", "NVFP4A16"),
    "w4a4-peer-default": Method("peer", "NVFP4 W4A4", "NVFP4", activations=True),
}
EXPANDED_ROWS = ["nvfp4", "nvfp4-nearest"]


@dataclass(frozen=True)
class Subject:
    """A model to measure. If `is_expanded`, its checkpoints are in our dialect, and are converted to float32."""

    name: str
    source: Path
    scratch: Path
    is_expanded: bool


def standard_library_source() -> str:
    """Returns the top-level modules of the running Python's standard library, in the order of their names."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "\n".join(file.read_text(encoding="utf-8") for file in files if file.stem != "sitecustomize")


def write_windows(subject: Subject, texts: dict[str, str], options: argparse.Namespace) -> dict[str, str]:
    """Saves evenly spaced windows of each text's tokens, and returns a description of the machine."""
    import torch
    from transformers import AutoTokenizer

    tokenizer, windows = AutoTokenizer.from_pretrained(subject.source), {}
    for kind, text in texts.items():
        tokens = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        count = len(tokens) // options.window
        if count < options.windows:
            raise ValueError(f"the {kind} fills {count} windows, and {options.windows} are needed")
        chosen = torch.arange(options.windows) * count // options.windows
        windows[kind] = tokens[: count * options.window].view(count, -1)[chosen]
    torch.save(windows, subject.scratch / "windows.partial")
    (subject.scratch / "windows.partial").rename(subject.scratch / "windows.pt")
    return calibration_peer.setup(options.device)


def write_calibration_tokens(subject: Subject, options: argparse.Namespace) -> None:
    """Saves the tokens that our own rows calibrate on, for the peer."""
    import torch

    from narrowfloat.checkpoints.loading import open_checkpoint
    from narrowfloat.checkpoints.pipeline.calibration.interface import CalibrationSettings, open_calibrator

    (folder := subject.scratch / "text").mkdir()
    settings = CalibrationSettings(folder, options.device, tokens=options.tokens, seed=options.seed)
    tokens = open_calibrator(open_checkpoint(subject.source), settings).text().calibration
    torch.save(tokens.cpu(), subject.scratch / "calibration.pt")
    release_memory()


def quantize(subject: Subject, method: Method, output: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Writes one row's checkpoint, and returns what is known of its calibration."""
    import torch

    from narrowfloat.checkpoints import quantize_checkpoint

    if method.tool == "peer":
        tokens = torch.load(subject.scratch / "calibration.pt")
        keywords = {"observer": method.observer, "batch_size": options.peer_batch_size}
        calibration_peer.run_gptq(subject.source, method.scheme, output, tokens, options.device, **keywords)
        return {"calibration_tokens": tokens.numel()}
    keywords = {"device": options.device} | ({"dialect": "narrowfloat"} if subject.is_expanded else {})
    if method.tool == "nearest":
        quantize_checkpoint(subject.source, method.scheme, output, **keywords)
        return {}
    keywords |= {"calibration_tokens": options.tokens, "seed": options.seed}
    keywords |= {"activations": method.scheme} if method.activations else {}
    keywords |= {"bits": method.bits} if method.bits else {}
    report = quantize_checkpoint(subject.source, method.scheme, output, calibrate=True, **keywords)
    return {"calibration_tokens": report.calibration.tokens, "own_report": asdict(report.calibration)}


def load_stock(folder: Path, device: str) -> Any:
    """Loads a checkpoint in stock transformers, to run in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if info["missing_keys"] or info["unexpected_keys"]:
        raise RuntimeError(f"transformers did not load {folder} as it was written: {info}")
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer and not quantizer.quantization_config.dequantize:
        # The first forward pass would do this, but it expands FP4 weights to bfloat16, which must then be cast.
        # Loading with dequantize=True is no substitute, because some releases then stop rounding the activations.
        quantizer.compressor.decompress_model(model.to(device))
    return torch.nn.Module.float(model).to(device).eval()


def borrow_input_scales(model: Any, original: Any, subject: Subject) -> None:
    """Makes a weight-only NVFP4 model W4A4, with compressed-tensors' own rounding and min-max input scales.

    Static scales need calibration, so no command of ours writes W4A4 with weights that are rounded to nearest.
    """
    import torch
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import generate_gparam

    layers = {name: each for name, each in model.named_modules() if hasattr(each, "quantization_scheme")}
    maxima: dict[str, Any] = {}

    def observe(name: str, x: Any) -> None:
        maxima[name] = torch.maximum(x.abs().max(), maxima.get(name, x.new_zeros(())))

    hooks = [
        original.get_submodule(name).register_forward_pre_hook(lambda _, x, name=name: observe(name, x[0]))
        for name in layers
    ]
    for batch in torch.load(subject.scratch / "calibration.pt").split(EVALUATION_BATCH):
        original.base_model(batch.to(original.device), use_cache=False)
    for hook, (name, layer) in zip(hooks, layers.items(), strict=True):
        hook.remove()
        layer.quantization_scheme.input_activations = preset_name_to_scheme("NVFP4", ["Linear"]).input_activations
        scale = generate_gparam(-maxima[name], maxima[name])
        layer.register_parameter("input_global_scale", torch.nn.Parameter(scale, requires_grad=False))


def check_quantization(model: Any, checkpoint: Any, rounds_activations: bool) -> None:
    """Raises unless each layer computes with the checkpoint's quantized weight, and rounds its input only in W4A4."""
    import torch

    import narrowfloat as nf

    for name in (name for name, entry in checkpoint.entries.items() if entry.scheme):
        path = name.removesuffix(".weight")
        layer = (model if path.partition(".")[0] in dict(model.named_children()) else model.base_model).get_submodule(
            path
        )
        stored = torch.from_numpy(nf.dequantize(checkpoint[name], "float32")).to(model.device)
        if (error := (layer.weight - stored).norm() / stored.norm()) > 2**-8:  # bfloat16's rounding is allowed
            raise RuntimeError(f"{name} differs from the checkpoint's by {error:.2%} in transformers")
        if isinstance(layer, torch.nn.Linear):
            x = torch.randn(1, 4, layer.in_features, device=model.device)
            exact = torch.nn.functional.linear(x, layer.weight, layer.bias)
            if bool((layer(x) - exact).norm() > 1e-3 * exact.norm()) != rounds_activations:
                raise RuntimeError(f"{path} {'does not round' if rounds_activations else 'rounds'} its input")


def divergence(original: Any, model: Any, windows: Any) -> dict[str, float]:
    """Returns the mean KL(original || model), its standard error over the windows, and the top-1 agreement."""
    import torch

    kl, agreement = [], []
    for batch in windows.to(model.device).split(EVALUATION_BATCH):
        for logits in zip(*(each(batch, use_cache=False).logits for each in (original, model)), strict=True):
            p, q = (each.log_softmax(-1) for each in logits)
            kl.append((p.exp() * (p - q)).sum(-1).mean())
            agreement.append((p.argmax(-1) == q.argmax(-1)).float().mean())
    means = torch.stack(kl).double()
    return {
        "kl": float(means.mean()),
        "standard_error": float(means.std() / len(means) ** 0.5),
        "top1_agreement": float(torch.stack(agreement).mean()),
    }


def measure(subject: Subject, row: str, options: argparse.Namespace) -> dict[str, Any]:
    import torch

    from narrowfloat.checkpoints import convert_checkpoint
    from narrowfloat.checkpoints.loading import open_checkpoint

    method, folder = METHODS[row], subject.scratch / row
    folder.mkdir()
    written = loaded = folder / "quantized"
    start = time.perf_counter()
    result = asdict(method) | quantize(subject, method, written, options)
    result |= {"seconds": time.perf_counter() - start, "jobs": options.jobs, "expanded": subject.is_expanded}
    release_memory()

    checkpoint = open_checkpoint(written)
    weights = [entry for entry in checkpoint.entries.values() if entry.scheme]
    result["bytes"] = sum(file.stat().st_size for file in written.glob("*.safetensors"))
    result["bits_per_weight"] = 8 * sum(each.nbytes for each in weights) / sum(each.size for each in weights)
    if subject.is_expanded:
        convert_checkpoint(written, "float32", loaded := folder / "expanded")
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    with torch.no_grad():
        original, model = load_stock(subject.source, options.device), load_stock(loaded, options.device)
        if method.tool == "nearest" and method.activations:
            borrow_input_scales(model, original, subject)
        check_quantization(model, checkpoint, method.activations)
        windows = wait_for_windows(subject)
        result |= {kind: divergence(original, model, windows[kind]) for kind in TEXTS}
    del original, model
    release_memory()
    shutil.rmtree(folder)
    return result


def wait_for_windows(subject: Subject) -> dict[str, Any]:
    """Returns the held-out tokens, which another process writes while this one quantizes."""
    import torch

    deadline = time.monotonic() + 60
    while not (subject.scratch / "windows.pt").exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return torch.load(subject.scratch / "windows.pt")


def release_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def start_worker(needs_peer: bool) -> None:
    """Imports everything once in each process, while the other processes do the same."""
    import transformers.modeling_utils  # noqa: F401

    if needs_peer:
        calibration_peer.import_peer()


def needs_tokens(row: str) -> bool:
    return METHODS[row].tool == "peer" or (METHODS[row].tool == "nearest" and METHODS[row].activations)


def run(subjects: list[Subject], texts: dict[str, str], results: dict[str, Any], options: argparse.Namespace) -> int:
    """Runs the rows that `results` lacks, saves after each one, and returns the number of failures."""
    rows = {
        each: [
            row
            for row in (EXPANDED_ROWS if each.is_expanded else options.rows)
            if row not in results["models"].setdefault(each.name, {})
        ]
        for each in subjects
    }
    needs_peer = any(METHODS[row].tool == "peer" for each in rows.values() for row in each)
    start, failures, tasks = time.perf_counter(), 0, dict[Future[Any], tuple[Subject, str]]()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), start_worker, (needs_peer,)) as pool:

        def submit(subject: Subject, names: list[str]) -> None:
            tasks.update({pool.submit(measure, subject, row, options): (subject, row) for row in names})

        for each in subjects:
            tasks[pool.submit(write_windows, each, texts, options)] = each, "held-out text"
            if any(map(needs_tokens, rows[each])):
                tasks[pool.submit(write_calibration_tokens, each, options)] = each, "calibration text"
        for tool in ("calibrated", "nearest"):  # the slowest rows go first
            for each in subjects:
                submit(each, [row for row in rows[each] if METHODS[row].tool == tool and not needs_tokens(row)])
        while tasks:
            for task in wait(tasks, return_when=FIRST_COMPLETED).done:
                subject, name = tasks.pop(task)
                outcome = "done"
                if error := task.exception():
                    failures, outcome = failures + 1, "FAILED\n" + "".join(traceback.format_exception(error))
                elif name == "calibration text":
                    submit(subject, list(filter(needs_tokens, rows[subject])))
                elif name == "held-out text":
                    results["setup"] = task.result()
                else:
                    results["models"][subject.name][name] = result = task.result()
                    outcome = ", ".join(f"{kind} KL {result[kind]['kl']:.4f}" for kind in TEXTS)
                    save(results, options.output)
                print(f"{time.perf_counter() - start:4.0f} s  {subject.name}, {name}: {outcome}", flush=True)
    save(results, options.output)
    return failures


def save(results: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".partial").write_text(json.dumps(results, indent=1) + "\n")
    path.with_suffix(".partial").replace(path)


def local_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="*", default=MODELS, metavar="MODEL", help="folders or hub ids; by default two of SmolLM2")
    add("--expanded", nargs="+", default=[], metavar="MODEL", help="models, such as GPT-2, to expand to float32")
    add("--prose", type=Path, required=True, metavar="FILE", help="the held-out prose; see docs/accuracy.md")
    add("--code", type=Path, metavar="FILE", help="the held-out code; by default Python's standard library")
    add("--rows", nargs="+", choices=METHODS, default=list(STANDARD), metavar="ROW", help=", ".join(METHODS))
    add("--all-rows", dest="rows", action="store_const", const=list(METHODS), help="adds the optional rows")
    add("--device", default="cpu")
    add("--jobs", type=int, default=1, help="how many rows run at once, each in a process")
    add("--tokens", type=int, help="how many to calibrate on; by default as many as --calibrate chooses")
    add("--seed", type=int, default=0)
    add("--windows", type=int, default=64, help="the number of held-out windows of each text")
    add("--window", type=int, default=512, help="the number of tokens in each")
    add("--peer-batch-size", type=int, default=calibration_peer.BATCH_SIZE)
    add("--output", type=Path, default=Path("out/calibration_accuracy.json"))
    options = parser.parse_args()
    if options.windows < 2:
        parser.error("a standard error needs at least 2 windows")
    return options


def main() -> None:
    options = parse_options()
    calibration_peer.quieten()
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // options.jobs)))
    code = options.code.read_text(encoding="utf-8") if options.code else standard_library_source()
    texts = {"prose": options.prose.read_text(encoding="utf-8"), "code": code}
    settings = {key: vars(options)[key] for key in ("device", "tokens", "seed", "windows", "window")}
    settings |= {f"{kind}_sha256": hashlib.sha256(text.encode()).hexdigest() for kind, text in texts.items()}
    results = (
        json.loads(options.output.read_text()) if options.output.exists() else {"settings": settings, "models": {}}
    )
    if results["settings"] != settings:
        sys.exit(f"{options.output} holds results for other settings or texts; choose another --output")
    with tempfile.TemporaryDirectory() as scratch:
        subjects = [
            Subject(Path(model).name, local_folder(model), Path(tempfile.mkdtemp(dir=scratch)), is_expanded)
            for models, is_expanded in ((options.models, False), (options.expanded, True))
            for model in models
        ]
        failures = run(subjects, texts, results, options)
    print("\n" + accuracy_tables(results))
    sys.exit(f"{failures} tasks failed, as shown above." if failures else 0)


if __name__ == "__main__":
    main()
