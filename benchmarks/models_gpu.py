"""What a user's own call gets from a whole model on a GPU, at batch 1, beside bfloat16 transformers.

    python benchmarks/models_gpu.py
    python benchmarks/models_gpu.py --only llama

The models have the shapes of published ones, random weights, and a bfloat16 embedding and head. `generate_text` is
timed whole, with its tokenizing, prompt, graph capture and streaming. Only the rate after a long prompt is counted
from the first token.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from report import BEST, Row, print_table
from timing_gpu import memory_ceiling
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import narrowfloat.torch as nft

_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_QWEN = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_GEMMA = {"hidden_size": 3584, "intermediate_size": 14336, "num_attention_heads": 16, "num_key_value_heads": 8}
# model type: the name, the scheme, the sizes, and the least tokens a second
MODELS: dict[str, tuple[str, str, dict[str, Any], float | None]] = {
    "llama": ("Llama 3 8B", "nvfp4", _LLAMA | {"num_hidden_layers": 32, "vocab_size": 128256}, 350),
    "qwen3_moe": ("12 layers of Qwen3-30B-A3B", "mxfp4", _QWEN | {"num_hidden_layers": 12, "vocab_size": 151936}, 400),
    "gemma2": ("Gemma 2 9B", "nvfp4", _GEMMA | {"num_hidden_layers": 42, "vocab_size": 256000}, None),
}
PROMPT, TOKENS, STOCK_TOKENS = 32, 256, 32
STOCK = "bfloat16 transformers"


def build(model_type: str) -> Any:
    torch.manual_seed(0)
    no_special_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(
        model_type, **MODELS[model_type][2], **no_special_tokens, max_position_embeddings=8192
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def pack(model: Any) -> Any:
    scheme = MODELS[model.config.model_type][1]
    nft.quantize_model(model, scheme, scale_rule="amax" if scheme == "nvfp4" else None)
    return model


def tokenizer_for(model: Any) -> Any:
    """Each token is its own number, as a word."""
    inner = Tokenizer(models.WordLevel({str(token): token for token in range(model.config.vocab_size)}, "0"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner)


def random_tokens(length: int) -> torch.Tensor:
    return torch.randint(100_000, (length,), generator=torch.Generator().manual_seed(length))


def generate(model: Any, tokenizer: Any, length: int, count: int, **options: Any) -> list[float]:
    """Returns when each token arrived and then when the call returned, in seconds from the call."""
    prompt, times = " ".join(map(str, random_tokens(length).tolist())), []
    torch.cuda.synchronize()
    start = time.perf_counter()
    note = lambda _: times.append(time.perf_counter() - start)  # noqa: E731
    text = nft.generate_text(model, tokenizer, prompt, max_tokens=count, on_text=note, **options)
    note(None)
    if len(text.split()) != count:
        raise SystemExit(f"{len(text.split())} tokens were generated, and not {count}")
    return times


def stock_seconds(model: Any, length: int, count: int) -> float:
    """Times `model.generate`. cuDNN's attention is off, because it would compile for every new length."""
    tokens = random_tokens(length)[None].cuda()
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False).cpu()
    return time.perf_counter() - start


def medians(*measures: Callable[[], float], rounds: int = 3) -> list[float]:
    """Takes the measures in turn, after a round that warms them up."""
    results = [[measure() for measure in measures] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def bytes_per_token(model: Any) -> float:
    """Counts what one step must read: all weights but the embedding and the experts that are not chosen."""
    config = model.config
    share = config.num_experts_per_tok / config.num_experts if hasattr(config, "num_experts") else 1
    tensors = {name: each for name, each in model.state_dict().items() if "embed_tokens" not in name}
    return float(sum(each.nbytes * (share if ".experts." in name else 1) for name, each in tensors.items()))


def gigabytes(model: Any) -> float:
    return sum({each.data_ptr(): each.nbytes for each in model.state_dict().values()}.values()) / 1e9


def check(model: Any, tokenizer: Any) -> None:
    """Each generated token must be one that the model's own forward pass finds likeliest, within rounding."""
    tokens = list(map(int, nft.generate_text(model, tokenizer, "5 6 7", max_tokens=24).split()))
    with torch.no_grad():
        logits = model(torch.tensor([[5, 6, 7, *tokens[:-1]]], device="cuda")).logits[0, 2:].float()
    shortfall = (logits.amax(-1) - logits[range(len(tokens)), tokens]) / logits.std(-1)
    if not shortfall.max() < 0.5:  # a random token falls short by about 4.5
        raise SystemExit(f"generate_text chose an unlikely token: {shortfall}")


def rows_for(model_type: str, ceiling: float) -> list[Row]:
    name, scheme, _, least = MODELS[model_type]
    plain = build(model_type)
    packed, tokenizer, case = pack(copy.deepcopy(plain)), tokenizer_for(plain), f"{name} in {scheme}"
    check(packed, tokenizer)
    case += f", {nft.which_decoder(packed).split()[0]}"

    def rate(model: Any, **options: Any) -> float:
        return TOKENS / generate(model, tokenizer, PROMPT, TOKENS, **options)[-1]

    def rate_after(length: int) -> float:
        times = generate(packed, tokenizer, length, TOKENS)
        return (TOKENS - 1) / (times[-1] - times[0])

    timed = (partial(stock_seconds, model, PROMPT, STOCK_TOKENS) for model in (packed, plain))
    stock_packed, stock = (STOCK_TOKENS / seconds for seconds in medians(*timed, rounds=2))
    (ours,), (unpacked,) = medians(partial(rate, packed)), medians(partial(rate, plain), rounds=1)
    most = ceiling / bytes_per_token(packed)
    marks, goals = ({"target": least}, {"target": 1.0}) if least else ({"eager": stock_packed}, {"eager": 5.0})
    rows = [
        Row("generate_text", case, "tokens/s", ours, {STOCK: stock}, goals, most, marks),
        Row(
            "generate_text",
            f"{name} unquantized",
            "tokens/s",
            unpacked,
            {STOCK: stock},
            {},
            ceiling / bytes_per_token(plain),
        ),
        Row("model.generate", f"{name} in {scheme}", "tokens/s", stock_packed, {STOCK: stock}, {BEST: 1.0}),
    ]
    rows.append(Row("memory", f"{name} in {scheme}, weights", "GB", gigabytes(packed), {STOCK: gigabytes(plain)}))
    if least is None:
        return rows

    sampled, short, long = medians(
        partial(rate, packed, temperature=0.8, top_p=0.9), partial(rate_after, PROMPT), partial(rate_after, 4096)
    )
    prompt, own_plain, stock_packed, stock_plain = medians(
        *(lambda model=model: generate(model, tokenizer, 2048, 1)[-1] * 1e3 for model in (packed, plain)),
        *(lambda model=model: stock_seconds(model, 2048, 1) * 1e3 for model in (packed, plain)),
    )
    return [
        *rows,
        Row("generate_text", f"{case}, sampling with top_p", "tokens/s", sampled, ceiling=most),
        Row(
            "generate_text", f"{case}, after a {PROMPT}-token prompt, without its time", "tokens/s", short, ceiling=most
        ),
        Row(
            "generate_text",
            f"{case}, after a 4096-token prompt, without its time",
            "tokens/s",
            long,
            {},
            {"short": 0.8},
            marks={"short": short},
        ),
        Row("prompt", f"{name} in {scheme}, 2048 tokens", "ms", prompt, {STOCK: stock_plain}, {BEST: 0.95}),
        Row(
            "prompt",
            f"{name} in {scheme}, the same against our own",
            "ms",
            prompt,
            {"generate_text on bfloat16": own_plain},
            {BEST: 0.95},
        ),
        Row(
            "prompt",
            f"{name} in {scheme}, the same by model.generate",
            "ms",
            stock_packed,
            {STOCK: stock_plain},
            {BEST: 0.95},
        ),
    ]


def first_token_rows() -> list[Row]:
    """Starts two processes with one new cache folder, so that the first compiles and the second does not."""
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, __file__, "--first-token"], os.environ | {"TRITON_CACHE_DIR": cache}
        runs = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
    case = f"{MODELS['llama'][0]} in {MODELS['llama'][1]}, once loaded"
    return [
        Row(
            "first token",
            f"{case}, {state} cache",
            "s",
            float(run.split()[-1]),
            {},
            {"target": 1},
            marks={"target": most},
        )
        for run, state, most in zip(runs, ("cold", "warm"), (10, 2), strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=[*MODELS, "first-token"])
    parser.add_argument("--first-token", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_token:
        model = pack(build("llama"))
        print(generate(model, tokenizer_for(model), PROMPT, TOKENS)[0])
        return
    ceiling = memory_ceiling()
    for part in options.only or [*MODELS, "first-token"]:
        print_table(first_token_rows() if part == "first-token" else rows_for(part, ceiling))


if __name__ == "__main__":
    main()
