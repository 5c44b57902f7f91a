"""`generate_text` and `which_decoder`."""

from collections.abc import Callable
from typing import Any

import torch

from narrowfloat.errors import InvalidValueError, check_choice, require
from narrowfloat.torch.decoding import decoders
from narrowfloat.torch.decoding.models import check_tokens, context_length
from narrowfloat.torch.decoding.request import Request
from narrowfloat.torch.decoding.sampling import Sampler
from narrowfloat.torch.decoding.streaming import TextStream
from narrowfloat.torch.decoding.tokenizer import encode_prompt


def generate_text(
    model: Any,
    tokenizer: Any,
    prompt: str,
    *,
    max_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | None = None,
    chat: bool = True,
    on_text: Callable[[str], object] | None = None,
    decoder: str | None = None,
) -> str:
    """Returns the text that a causal language model generates after `prompt`.

    Generation stops at `max_tokens`, at the end of the context, or at any EOS token of the tokenizer, the config or the
    generation config. Nothing else in the generation config applies, and the model runs in evaluation mode.

    Args:
        model: a transformers model, packed or not.
        tokenizer: the model's tokenizer.
        prompt: the text to continue or to answer.
        max_tokens: the greatest number of new tokens.
        temperature: the sampling temperature. 0 decodes greedily.
        top_p: samples only from the likeliest tokens that add up to this probability.
        top_k: samples only from this many of the likeliest tokens. 0 allows all.
        seed: makes sampling repeatable, and leaves torch's global generator as it was.
        chat: whether to wrap the prompt as a user's message in the tokenizer's chat template, if it has one.
        on_text: a function that is called with each new piece of the text.
        decoder: "fused", "graph" or "eager". By default it is the first of these that can run the model.
            `which_decoder` says which that is.
    """
    require("transformers", "generate_text", extra="models")
    if decoder is not None:
        check_choice("generate_text", "decoder", decoder, decoders.NAMES)
    if max_tokens < 1:
        raise InvalidValueError(f"generate_text: max_tokens is {max_tokens}", "pass at least 1")
    context = context_length("generate_text", model)
    sampler = Sampler(temperature, top_p, top_k, seed)
    tokens = encode_prompt(tokenizer, prompt, chat)[0]
    room = context - len(tokens) if context else max_tokens
    if not len(tokens) or room < 1:
        remedy = f"pass fewer than the {context} that the model takes" if len(tokens) else "pass some text"
        raise InvalidValueError(f"generate_text: the prompt has {len(tokens)} tokens", remedy)
    check_tokens("generate_text", model, tokens)

    stream = TextStream(tokenizer, on_text)
    request = Request(
        tokens.to(model.device), min(max_tokens, room), sampler, _eos_tokens(model, tokenizer), stream.put
    )
    decoders.decode(model, request, decoder)
    return stream.end()


def which_decoder(model: Any) -> str:
    """Returns how `generate_text` decodes with this model, and why not in a faster way. It decodes a few tokens to see.

    Returns:
        "fused", "graph" or "eager". The last two go on with the reasons, as in "graph (not fused: gemma2 has no fused
        step)".
    """
    require("transformers", "which_decoder", extra="models")
    context_length("which_decoder", model)
    prompt = torch.ones(2, dtype=torch.long, device=model.device)
    return decoders.decode(model, Request(prompt, 3, Sampler(0, 1, 0, None), (), lambda _: None), None)


def _eos_tokens(model: Any, tokenizer: Any) -> tuple[int, ...]:
    """Chat models often name the token that ends a turn in only one of these places."""
    found: set[int] = set()
    for source in (tokenizer, model.generation_config, model.config, model.config.get_text_config()):
        if (tokens := getattr(source, "eos_token_id", None)) is not None:
            found.update(torch.as_tensor(tokens).reshape(-1).tolist())
    return tuple(sorted(token for token in found if token >= 0))
