"""SmolLM2 on the CPU: `generate_text` beside llama.cpp on the same weights as GGUF, and stock transformers in bfloat16.

llama.cpp is timed if `llama-cpp-python` is installed, which builds it for this processor. Each figure is the best of
several whole calls, so it includes any set-up, and decoding includes its short prompt.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ggml
import numpy as np
import torch
from report import BEST, Row, print_table
from timing_cpu import N_THREADS, SETTLE
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowfloat.torch as nft
from narrowfloat.checkpoints import convert_checkpoint, quantize_checkpoint

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHORT_PROMPT, ANSWER = "The capital of France is", "Paris"
PROMPT_TOKENS = 512
LLAMA_CPP, STOCK = "llama.cpp", "stock bfloat16"

Generate = Callable[[str, int], str]  # continues a text greedily by exactly that many tokens


def ours(model: Any, tokenizer: Any) -> Generate:
    model.config.eos_token_id = model.generation_config.eos_token_id = None
    return lambda text, count: nft.generate_text(model, tokenizer, text, max_tokens=count, chat=False)


def stock(name: str, tokenizer: Any) -> Generate:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def generate(text: str, count: int) -> str:
        prompt = tokenizer(text, return_tensors="pt")
        tokens = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return tokenizer.decode(tokens[0, -count:])

    return generate


def llama_cpp(path: Path, tokenizer: Any, flash_attention: bool) -> Generate:
    """The loop takes the argmax itself, which costs less than the package's samplers."""
    import llama_cpp

    threads = {"n_threads": N_THREADS, "n_threads_batch": N_THREADS}
    model = llama_cpp.Llama(str(path), n_ctx=2 * PROMPT_TOKENS, flash_attn=flash_attention, verbose=False, **threads)

    def generate(text: str, count: int) -> str:
        model.reset()
        pending, tokens = tokenizer.encode(text), []
        for _ in range(count):
            model.eval(pending)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            tokens += (pending := [int(logits.argmax())])
        return tokenizer.decode(tokens)

    return generate


def long_prompt(tokenizer: Any) -> str:
    """A text of PROMPT_TOKENS tokens that ends as SHORT_PROMPT does."""
    ending = tokenizer.encode(f"\n{SHORT_PROMPT}")
    filler = tokenizer.encode("The quick brown fox jumps over the lazy dog. " * PROMPT_TOKENS)
    text = tokenizer.decode(filler[: PROMPT_TOKENS - len(ending)] + ending)
    assert len(tokenizer.encode(text)) == PROMPT_TOKENS
    return text


def best_seconds(calls: dict[tuple[str, ...], Callable[[], str]], rounds: int) -> dict[tuple[str, ...], float]:
    """The contenders take turns, so that a busy spell slows all alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(SETTLE)
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def weight_bytes(model: torch.nn.Module) -> int:
    """Of all its parameters and buffers, counting tied ones once."""
    return sum({each.data_ptr(): each.nbytes for each in (*model.parameters(), *model.buffers())}.values())


def measure(scheme: str, folder: Path, options: argparse.Namespace, tokenizer: Any, unpacked: Generate) -> list[Row]:
    quantize_checkpoint(options.model, scheme, packed := folder / scheme)
    model = nft.from_pretrained(packed)
    contenders = {("ours",): ours(model, tokenizer), (STOCK,): unpacked}
    if ggml.PACKAGE:
        convert_checkpoint(packed, "gguf", converted := folder / f"{scheme}-gguf")
        for attention in ("flash", "plain"):  # the faster counts
            contenders[LLAMA_CPP, attention] = llama_cpp(
                next(converted.glob("*.gguf")), tokenizer, attention == "flash"
            )
    for name, generate in contenders.items():
        assert ANSWER in (text := generate(SHORT_PROMPT, 8)), (name, text)

    case, rows = f"{options.model.split('/')[-1]} in {scheme}", []
    jobs = {
        "decoding": (f"decoding {options.tokens} tokens", SHORT_PROMPT, options.tokens, options.tokens),
        "prompt": (f"a prompt of {PROMPT_TOKENS} tokens", long_prompt(tokenizer), 1, PROMPT_TOKENS),
    }
    for job in options.jobs:
        title, text, count, n_timed = jobs[job]
        seconds = best_seconds({name: partial(call, text, count) for name, call in contenders.items()}, options.rounds)
        rates = {name[0]: n_timed / seconds[name] for name in sorted(seconds, key=seconds.__getitem__, reverse=True)}
        goal = 1.2 if job == "decoding" else 0.85
        rows.append(
            Row(
                "generate_text" if job == "decoding" else "prompt",
                f"{case}, {title}",
                "tokens/s",
                rates.pop("ours"),
                rates,
                {BEST: goal},
            )
        )

    held, marks = weight_bytes(model) / 1e6, {"its file": (packed / "model.safetensors").stat().st_size / 1e6}
    return [
        *rows,
        Row("memory", f"{case}, weights after generating", "MB", held, {}, {"its file": 1 / 1.05}, marks=marks),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--schemes", nargs="+", default=["nvfp4", "mxfp4"])
    parser.add_argument("--jobs", nargs="+", choices=["decoding", "prompt"], default=["decoding", "prompt"])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.eos_token = None  # so that every reply has its full length
    unpacked = stock(options.model, tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            row for scheme in options.schemes for row in measure(scheme, Path(folder), options, tokenizer, unpacked)
        )


if __name__ == "__main__":
    main()
