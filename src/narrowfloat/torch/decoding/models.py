"""What generating, comparing and calibrating all ask of a causal language model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from narrowfloat.errors import InvalidTypeError, InvalidValueError

_cudnn_lock = threading.Lock()
_cudnn_settings: list[bool] = []  # what each running call found


def context_length(operation: str, model: Any) -> int | None:
    """Returns a causal language model's context length, or None if its config has none."""
    if not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
        raise InvalidTypeError(f"{operation}: the model is a {type(model).__name__}", "pass a causal language model")
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return length if length and length > 0 else None


def check_tokens(operation: str, model: Any, tokens: torch.Tensor) -> None:
    if (largest := int(tokens.max())) >= (size := model.config.get_text_config().vocab_size):
        raise InvalidValueError(
            f"{operation}: the tokenizer gives token {largest}, but the model has {size}",
            "use the model's own tokenizer",
        )


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Turns dropout off, and afterwards restores each module's mode."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN's attention would compile a kernel for each length that the text reaches.

    The setting is the whole process's, so of several overlapping calls, only the last to end restores it.
    """
    with _cudnn_lock:
        _cudnn_settings.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            torch.backends.cuda.enable_cudnn_sdp(_cudnn_settings.pop())
