"""`compare_models`: measures how two language models differ on a text."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from narrowfloat.errors import InvalidValueError
from narrowfloat.torch.decoding.models import check_tokens, context_length
from narrowfloat.torch.decoding.tokenizer import added_bos

_CHUNK_ROWS = 64  # rows of logits that are converted to float64 at a time
_PARTS = 8  # a single window is cut into this many parts to estimate the standard error


@dataclass(frozen=True)
class TextComparison:
    """The result of `compare_models`.

    Attributes:
        perplexity_a: the first model's perplexity.
        perplexity_b: the second model's perplexity.
        kl: the mean KL(A || B) of the next token's distribution, in nats.
        top1_agreement: the fraction of positions at which both models rank the same token first.
        tokens: the number of tokens that were predicted.
        window: the greatest number of tokens in one forward pass.
        kl_standard_error: the standard error of `kl`. Neighboring tokens are correlated, so it comes from the spread
            between windows, or between eighths of the window if there is only one. It is NaN for a single token.
    """

    perplexity_a: float
    perplexity_b: float
    kl: float
    top1_agreement: float
    tokens: int
    window: int
    kl_standard_error: float = math.nan


@torch.no_grad()
def compare_models(
    a: Any,
    b: Any,
    tokenizer: Any,
    text: str,
    *,
    max_tokens: int | None = None,
    window: int = 512,
    progress: Callable[[int, int], object] | None = None,
) -> TextComparison:
    """Runs two causal language models over `text`, one window at a time. They may be on different devices.

    Windows do not overlap, and the first token of each is not predicted. That is the beginning-of-text token, if the
    tokenizer adds one.

    Args:
        a: the reference model, in evaluation mode.
        b: the model to compare with it, in evaluation mode.
        tokenizer: the tokenizer of both.
        text: the text to predict.
        max_tokens: how many of the text's first tokens to use. The default is all.
        window: the number of tokens in each window. It is shortened to the models' context length.
        progress: a function that is called with the number of windows done and the total.
    """
    for name, value in (("window", window), ("max_tokens", max_tokens)):
        if value is not None and value < 2:
            raise InvalidValueError(f"compare_models: {name} is {value}", "pass at least 2")
    window = min(window, *(context_length("compare_models", model) or window for model in (a, b)))
    if a.training or b.training:
        raise InvalidValueError("compare_models: a model is in training mode, where dropout applies", "call its eval()")
    windows = _windows(tokenizer, text, max_tokens, window)
    for model in (a, b):
        check_tokens("compare_models", model, torch.cat(windows))

    parts: list[Tensor] = []
    for done, tokens in enumerate(windows, 1):
        parts += _token_scores(a, b, tokens).tensor_split(min(_PARTS, len(tokens) - 1) if len(windows) == 1 else 1)
        if progress:
            progress(done, len(windows))
    scores = torch.cat(parts)
    loss_a, loss_b, kl, agreement = scores.mean(0)
    error = _standard_error([part[:, 2] for part in parts])
    return TextComparison(
        float(loss_a.exp()), float(loss_b.exp()), float(kl), float(agreement), len(scores), window, error
    )


def _standard_error(clusters: list[Tensor]) -> float:
    """Returns the cluster-robust standard error of the mean of all values. The clusters may differ in length."""
    if len(clusters) < 2:
        return math.nan
    values = torch.cat(clusters)
    mean = values.mean()
    residuals = torch.stack([(each - mean).sum() for each in clusters])
    return float(residuals.norm()) * math.sqrt(len(clusters) / (len(clusters) - 1)) / len(values)


def _windows(tokenizer: Any, text: str, max_tokens: int | None, window: int) -> list[Tensor]:
    start = added_bos(tokenizer)
    tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)[:max_tokens]
    if len(start + tokens) < 2:
        raise InvalidValueError(
            f"compare_models: the text has {len(tokens)} tokens, which is too few", "pass a longer text"
        )
    step = window - len(start)
    windows = (start + tokens[first : first + step] for first in range(0, len(tokens), step))
    return [torch.tensor(each) for each in windows if len(each) > 1]


def _token_scores(a: Any, b: Any, tokens: Tensor) -> Tensor:
    """Returns A's loss, B's loss, the KL divergence and the agreement for each predicted token, as [tokens, 4]."""
    logits_a, logits_b = (
        each(input_ids=tokens[None, :-1].to(each.device), use_cache=False).logits[0] for each in (a, b)
    )
    if logits_a.shape != logits_b.shape:
        raise InvalidValueError(
            f"compare_models: the vocabularies have {logits_a.shape[1]} and {logits_b.shape[1]} tokens",
            "pass models with the same vocabulary",
        )
    device = logits_a.device
    scores = []
    for *rows, targets in zip(
        *(each.split(_CHUNK_ROWS) for each in (logits_a, logits_b, tokens[1:, None])), strict=True
    ):
        p, q = (each.to(device, torch.float64).log_softmax(-1) for each in rows)
        losses = [-each.gather(1, targets.to(device))[:, 0] for each in (p, q)]
        kl = (p.exp() * (p - q)).masked_fill_(p.isneginf(), 0).sum(-1)
        scores.append(torch.stack([*losses, kl, (p.argmax(-1) == q.argmax(-1)).double()], 1))
    return torch.cat(scores).cpu()
