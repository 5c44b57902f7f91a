"""The time and GPU memory of `--calibrate` on Llama 3 8B's shape, beside those of llm-compressor's plain GPTQ.

The weights are random. Two models of a few blocks are timed, and the times are extrapolated to 32 blocks. Both tools
write NVFP4 weights and calibrate on the same number of tokens, after a warm-up that compiles their kernels.
"""

import argparse
import gc
import json
import math
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import calibration_peer
from report import markdown

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
TINY = dict(zip(LLAMA_3_8B, (128, 256, 4, 2, 512), strict=True))
ALL_BLOCKS, SEQUENCE_LENGTH, MEMORY_TARGET_GB = 32, 256, 24  # the length is the calibrator's on a GPU
WARM_UP_VOCABULARY, WARM_UP_TOKENS = 2048, 8192


class Stopwatch:
    """Adds up the wall time of each stage. A stage lasts until the next one is first reported."""

    def __init__(self, device: str) -> None:
        self.device, self.stage, self.since = device, "setting up", time.perf_counter()
        self.seconds: dict[str, float] = defaultdict(float)

    def enter(self, stage: str, *_: int) -> None:
        import torch

        if stage != self.stage:
            if self.device != "cpu":
                torch.cuda.synchronize(self.device)
            now = time.perf_counter()
            self.seconds[self.stage] += now - self.since
            self.stage, self.since = stage, now


def write_models(folder: Path, shape: dict[str, int], block_counts: list[int], device: str) -> dict[int, Path]:
    """Writes a Llama with random weights for each count of blocks. They share their files through hard links."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    def config(blocks: int) -> Any:
        settings = {"max_position_embeddings": 8192, "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
        return LlamaConfig(**shape, num_hidden_layers=blocks, tie_word_embeddings=False, **settings)

    with torch.device("meta"):
        state = LlamaForCausalLM(config(max(block_counts))).state_dict()
    block_of = {name: int(name.split(".")[2]) if ".layers." in name else -1 for name in state}
    folder.mkdir()
    torch.manual_seed(0)
    for block in set(block_of.values()):
        tensors = {
            name: torch.empty(each.shape, dtype=torch.bfloat16, device=device)
            .normal_(float(each.ndim == 1), 0.02)
            .cpu()
            for name, each in state.items()
            if block_of[name] == block
        }
        save_file(tensors, folder / str(block), {"format": "pt"})
    models = {count: folder / f"{count}-blocks" for count in block_counts}
    for count, model in models.items():
        config(count).save_pretrained(model)
        files = {block: f"model-{block + 2:05}-of-{count + 1:05}.safetensors" for block in range(-1, count)}
        for block, file in files.items():
            (model / file).hardlink_to(folder / str(block))
        index = {"metadata": {}, "weight_map": {name: files[at] for name, at in block_of.items() if at < count}}
        (model / "model.safetensors.index.json").write_text(json.dumps(index))
    return models


def run_ours(model: Path, output: Path, tokens: int | None, watch: Stopwatch) -> int:
    from narrowfloat.checkpoints import quantize_checkpoint

    keywords = {"calibration_tokens": tokens, "device": watch.device, "stage_progress": watch.enter}
    keywords["progress"] = partial(watch.enter, "Writing the checkpoint")
    return quantize_checkpoint(model, "nvfp4", output, calibrate=True, **keywords).calibration.tokens


def run_peer(model: Path, output: Path, tokens: int, watch: Stopwatch, batch_size: int) -> int:
    import torch

    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    ids = torch.randint(vocabulary, (max(1, tokens // SEQUENCE_LENGTH), SEQUENCE_LENGTH))
    calibration_peer.run_gptq(
        model, "NVFP4A16", output, ids, watch.device, batch_size=batch_size, begin_stage=watch.enter
    )
    return ids.numel()


def limit_memory(device: str, gigabytes: float) -> None:
    """Makes torch refuse to reserve more. Our calibrator then plans as it would on a GPU of that size."""
    import torch

    if device != "cpu":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, gigabytes * 1e9 / total), torch.device(device).index or 0)


def timed(tool: Callable[..., int], model: Path, tokens: int | None, device: str) -> dict[str, Any]:
    """Runs one tool from the source folder to the written checkpoint, and returns its times and peak memory."""
    import torch

    gc.collect()
    if device != "cpu":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    watch, output = Stopwatch(device), model.with_name("output")
    used = tool(model, output, tokens, watch)
    watch.enter("finished")
    shutil.rmtree(output)
    result = {"tokens": used, "seconds": {**watch.seconds, "total": sum(watch.seconds.values())}}
    if device != "cpu":
        result["allocated_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
        result["reserved_gb"] = torch.cuda.max_memory_reserved(device) / 1e9
    return result


def extrapolate(runs: dict[int, dict[str, Any]], stage: str) -> float:
    """Returns a stage's seconds for the whole model, on the line through the two measurements."""
    (few, first), (more, second) = ((count, runs[count]["seconds"].get(stage, 0)) for count in sorted(runs))
    return second + (second - first) / (more - few) * (ALL_BLOCKS - more)


def summary(runs: dict[str, dict[int, dict[str, Any]]], memory_gb: float) -> str:
    counts, cells = sorted(runs["narrowfloat"]), []
    for tool, each in runs.items():
        for stage in each[counts[-1]]["seconds"]:
            seconds = [*(each[count]["seconds"].get(stage, 0) for count in counts), extrapolate(each, stage)]
            cells.append([tool, f"{stage}, s", *(f"{value:.2f}" for value in seconds)])
        for key in ("allocated_gb", "reserved_gb"):
            if key in each[counts[-1]]:
                label = f"peak {key.removesuffix('_gb')}, GB"
                cells.append([tool, label, *(f"{each[count][key]:.1f}" for count in counts), ""])
    heads = ["tool", "measure", *(f"blocks: {count}" for count in counts), f"blocks: {ALL_BLOCKS}, extrapolated"]
    ours, largest = extrapolate(runs["narrowfloat"], "total"), runs["narrowfloat"][counts[-1]]
    lines = [markdown(heads, cells), f"Calibration used {largest['tokens']:,} tokens."]
    for stage, label in (("oneshot", "`oneshot` alone"), ("total", "loading, `oneshot` and saving")):
        ratio = ours / extrapolate(runs["llm-compressor"], stage)
        lines.append(f"Extrapolated, our whole job takes {ratio:.2f} of the time of the peer's {label}.")
    lines.append("The target is 1, and the stretch target is 0.5.")
    if "reserved_gb" in largest:
        lines.append(
            f"We reserved {largest['reserved_gb']:.1f} GB with {counts[-1]} blocks, under a limit of "
            f"{memory_gb:g} GB that the peer did not have."
        )
    if counts[-1] < ALL_BLOCKS:
        lines.append(
            f"Memory is not extrapolated. If all {ALL_BLOCKS} blocks "
            "do not fit under the limit, writing the text takes longer than the extrapolation says."
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--blocks", type=int, nargs=2, default=[1, 3], help="the two counts of blocks to time")
    parser.add_argument("--tokens", type=int, help="by default as many as --calibrate chooses for the larger model")
    parser.add_argument("--peer-batch-size", type=int, default=calibration_peer.BATCH_SIZE)
    parser.add_argument("--memory-gb", type=float, default=MEMORY_TARGET_GB, help="the GPU memory that we may use")
    parser.add_argument("--tiny", action="store_true", help="use a tiny shape, to check that the benchmark runs")
    parser.add_argument("--output", type=Path, default=Path("out/calibration_speed.json"))
    options = parser.parse_args()
    if not 0 < options.blocks[0] < options.blocks[1]:
        parser.error("--blocks takes a smaller count and then a larger one")
    calibration_peer.quieten()
    calibration_peer.import_peer()
    shape, device, tokens = TINY if options.tiny else LLAMA_3_8B, options.device, options.tokens
    tools = {"narrowfloat": run_ours, "llm-compressor": partial(run_peer, batch_size=options.peer_batch_size)}
    runs: dict[str, dict[int, dict[str, Any]]] = {name: {} for name in tools}
    results = {"setup": calibration_peer.setup(device), "shape": shape, "runs": runs}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        models = write_models(Path(scratch, "timed"), shape, options.blocks, device)
        # The warm-up's layers have the same shapes, because kernels are compiled for them.
        warm_up = write_models(Path(scratch, "warm-up"), shape | {"vocab_size": WARM_UP_VOCABULARY}, [1], device)[1]
        for name, tool in tools.items():
            limit_memory(device, options.memory_gb if name == "narrowfloat" else math.inf)
            seconds = timed(tool, warm_up, min(tokens or WARM_UP_TOKENS, WARM_UP_TOKENS), device)["seconds"]["total"]
            print(f"{name} warmed up in {seconds:.1f} s.", flush=True)
            for count in reversed(options.blocks):
                runs[name][count] = result = timed(tool, models[count], tokens, device)
                tokens = result["tokens"]
                print(f"{name}, {count} of {ALL_BLOCKS} blocks: {json.dumps(result)}", flush=True)
                options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\n{results['setup']}\n\n{summary(runs, options.memory_gb)}")


if __name__ == "__main__":
    main()
