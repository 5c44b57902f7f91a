"""Runs llm-compressor's GPTQ, for the two calibration benchmarks. Importing this module loads no framework."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

BATCH_SIZE = 64  # sequences in one forward pass; its default of 1 leaves a GPU idle


def quieten() -> None:
    """Turns off the telemetry, logs and progress bars of other packages. Call it before they are imported."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", TOKENIZERS_PARALLELISM="false")
    os.environ.setdefault("TQDM_DISABLE", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def import_peer() -> None:
    """Imports llm-compressor, and keeps only its warnings, such as that an observer fell back to another."""
    from llmcompressor import logger

    logger.remove()
    logger.add(sys.stderr, level="WARNING", filter=lambda record: record["level"].name != "METRIC")


def setup(device: str) -> dict[str, str]:
    """Returns the name of the device and the version of each package that the results depend on."""
    import torch

    found = {"device": torch.cuda.get_device_name(device) if device.startswith("cuda") else "CPU"}
    for package in ("torch", "transformers", "compressed-tensors", "llmcompressor"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def run_gptq(
    source: Path,
    scheme: str,
    output: Path,
    tokens: Any,
    device: str,
    *,
    observer: str | None = None,
    batch_size: int = BATCH_SIZE,
    begin_stage: Callable[[str], object] = lambda _: None,
) -> None:
    """Quantizes every linear layer but the head, on `tokens` [sequences, length], and writes the checkpoint.

    The model and the activations stay on the device, which is the fastest way to run it.
    """
    import_peer()
    import torch
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from tokenizers import Tokenizer, models
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    begin_stage("loading")
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto", device_map=device)
    begin_stage("oneshot")
    samples = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens]
    oneshot(
        model=model,
        # It insists on a tokenizer, which it does not use on a DataLoader.
        processor=PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())),
        dataset=torch.utils.data.DataLoader(samples, batch_size=batch_size),
        recipe=GPTQModifier(targets="Linear", scheme=scheme, ignore=["lm_head"], weight_observer=observer),
        num_calibration_samples=len(samples),
        sequential_offload_device=device,
    )
    begin_stage("saving")
    model.save_pretrained(output, save_compressed=True)
