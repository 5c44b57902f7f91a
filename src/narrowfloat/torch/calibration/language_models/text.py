"""The calibration text: what the model writes itself from varied openings, and any text of the user's."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowfloat.torch.calibration.language_models.user_text import format_chat
from narrowfloat.torch.decoding.tokenizer import added_bos

_FREE = -1  # marks a place where the model is to choose the token
_OPENINGS = (
    *("import", "The", "def", "In", "class", "Chapter", "#include", '"', "```python\n", "Problem:", "function", "Q:"),
    *("from", "1.", "#", "Abstract\n", "/*\n", "By", "SELECT", "Dear", "<!DOCTYPE html>\n", '{\n  "', "public class"),
    '"""',
)
_MEDIA_TOKEN = re.compile(r"(image|video|audio|vision|^[be]o[ia]_).*token_(id|index)$")


class Text(NamedTuple):
    """Token ids [sequences, length]. `user_tokens` counts those of the user's among the `calibration` ones."""

    calibration: Tensor
    held_out: Tensor
    user_tokens: int


class TextPlan(NamedTuple):
    """How much text there is, and how the model writes it.

    Attributes:
        sequences: how many there are to calibrate on, and `held_out` how many to measure on. All have one `length`.
        piece: the model writes a sequence as pieces of this length, `batch` of them at a time.
    """

    sequences: int
    held_out: int
    length: int
    piece: int
    batch: int


def write_text(
    model: Any, tokenizer: Any, user: list[int], plan: TextPlan, seed: int, progress: Callable[[int, int], None]
) -> Text:
    """Returns the text. The user's tokens fill at most half of it, because text from one domain overfits."""
    generator = torch.Generator().manual_seed(seed)
    allowed, total = _allowed_tokens(model, tokenizer), plan.sequences + plan.held_out
    start = beginning_of_text(model, tokenizer)
    pieces = _openings(tokenizer, start, allowed, total * plan.length // plan.piece, plan.piece, generator)
    tokens = pieces.view(total, plan.length)

    # The user's windows alternate with the model's. A short last one is an opening for the model to continue.
    step = plan.length - len(start)
    windows = [user[first : first + step] for first in range(0, len(user), step)]
    windows = [window if window[: len(start)] == start else start + window for window in windows]  # a chat has its own
    n_held_out = min(len(windows) * plan.held_out // total, plan.held_out // 2)
    places = [*range(plan.sequences, total, 2)[:n_held_out], *range(0, plan.sequences - 1, 2)]
    user_tokens = 0
    for place, window in zip(places, windows, strict=False):
        tokens[place, : len(window)] = torch.tensor(window)
        tokens[place, len(window) : -(-len(window) // plan.piece) * plan.piece] = _FREE
        user_tokens += (len(window) - len(start)) * (place < plan.sequences)

    batches = (pieces == _FREE).any(1).nonzero()[:, 0]
    batches = batches.tensor_split(max(-(-len(batches) // plan.batch), 1))
    sampler = _Sampler(allowed.to(model.device), torch.Generator(model.device).manual_seed(seed))
    for done, batch in enumerate(batches):
        sampler.on_step = lambda step, done=done: progress(done * plan.piece + step, len(batches) * plan.piece)
        pieces[batch] = sampler.complete(model, pieces[batch].to(model.device)).cpu()
    progress(len(batches) * plan.piece, len(batches) * plan.piece)
    return Text(tokens[: plan.sequences], tokens[plan.sequences :], user_tokens)


def beginning_of_text(model: Any, tokenizer: Any) -> list[int]:
    """Returns the token that every text starts with, if the model has one."""
    if tokenizer is not None:
        return added_bos(tokenizer)
    config = model.config.get_text_config()
    token = getattr(config, "bos_token_id", None)
    return [token] if isinstance(token, int) and 0 <= token < config.vocab_size else []


def random_tokens(model: Any, tokenizer: Any, length: int) -> Tensor:
    """Returns one fixed sequence [1, length] that the model accepts."""
    choices = _allowed_tokens(model, tokenizer).nonzero()[:, 0]
    return choices[torch.randint(len(choices), (1, length), generator=torch.Generator().manual_seed(0))]


def _allowed_tokens(model: Any, tokenizer: Any) -> Tensor:
    """Returns a mask without the vocabulary's padding and without the tokens that stand for images or sound."""
    allowed = torch.ones(model.config.get_text_config().vocab_size, dtype=torch.bool)
    if tokenizer is not None:
        allowed[len(tokenizer) :] = False
    for key, token in model.config.to_dict().items():
        if _MEDIA_TOKEN.search(key) and isinstance(token, int) and 0 <= token < len(allowed):
            allowed[token] = False
    return allowed


def _openings(
    tokenizer: Any, start: list[int], allowed: Tensor, count: int, length: int, generator: torch.Generator
) -> Tensor:
    """Returns `count` pieces that open in turn with a random token, as some kind of file does, and as a chat."""
    choices = allowed.nonzero()[:, 0]
    openings = [
        [*start, token] for token in choices[torch.randint(len(choices), (count,), generator=generator)].tolist()
    ]
    if tokenizer is not None:
        known = [start + tokenizer.encode(text, add_special_tokens=False) for text in _OPENINGS]
        chat = _chat_opening(tokenizer)
        if len(chat) > length // 4:  # a long system prompt would repeat itself in much of the text
            chat = start + chat[-(length // 4) :]
        for index in range(count):
            # The period is odd, so the user's windows displace each kind equally.
            opening = known[index % len(known)] if index % 7 in (1, 4) else chat if index % 7 in (2, 5) else []
            if opening and max(opening) < len(allowed):
                openings[index] = opening
    return torch.tensor([(opening[: length // 2] + [_FREE] * length)[:length] for opening in openings])


def _chat_opening(tokenizer: Any) -> list[int]:
    """Returns a chat up to the user's first word. The model then writes both the question and the answer."""
    marker = "narrowfloat"
    with suppress(Exception):  # there may be no template, and a template can raise anything
        before, found, _ = format_chat(tokenizer, [{"role": "user", "content": marker}]).partition(marker)
        return list(tokenizer.encode(before, add_special_tokens=False)) if found else []
    return []


class _Sampler:
    """A logits processor that samples with its own generator, at a temperature of 1, wherever no token is given."""

    def __init__(self, allowed: Tensor, generator: torch.Generator) -> None:
        self.allowed, self.generator = allowed, generator
        self.on_step: Callable[..., None] = lambda step: None

    def complete(self, model: Any, pieces: Tensor) -> Tensor:
        from transformers import GenerationConfig, LogitsProcessorList

        self.pieces, first = pieces, pieces[:, :1]
        if not len(pieces):
            return pieces
        settings = GenerationConfig(max_new_tokens=pieces.shape[1] - 1, do_sample=False, use_cache=True)
        return model.generate(
            input_ids=first,
            attention_mask=torch.ones_like(first),
            generation_config=settings,
            logits_processor=LogitsProcessorList([self]),
        )

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        self.on_step(tokens.shape[1])
        width = min(logits.shape[1], len(self.allowed))
        scores = logits[:, :width].masked_fill(~self.allowed[:width], -torch.inf).softmax(-1)
        sampled = (scores / torch.empty_like(scores).exponential_(generator=self.generator)).argmax(-1)
        given = self.pieces[:, tokens.shape[1]]
        return torch.zeros_like(logits).scatter_(1, sampled.where(given == _FREE, given)[:, None], 1.0)
