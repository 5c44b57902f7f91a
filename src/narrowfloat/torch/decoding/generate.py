"""`generate_text` and `load_tokenizer`."""

import copy
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from narrowfloat.checkpoints.loading import Checkpoint, open_checkpoint
from narrowfloat.checkpoints.pipeline import extras
from narrowfloat.checkpoints.sources import filenames
from narrowfloat.errors import CheckpointError, InvalidTypeError, InvalidValueError, first_line, option, require
from narrowfloat.torch_internals import child_modules, set_child_modules


def load_tokenizer(source: str | os.PathLike[str], *, dialect: str | None = None) -> Any:
    """Loads a checkpoint's tokenizer from its folder or its GGUF header. The checkpoint's own code is never run.

    Args:
        source: a folder, a file or a hub id.
        dialect: the checkpoint's dialect. By default it is detected.

    Returns:
        A transformers tokenizer, or None if the checkpoint has none.
    """
    require("transformers", "load_tokenizer", extra="models")
    return tokenizer_of(open_checkpoint(source, dialect))


def tokenizer_of(checkpoint: Checkpoint) -> Any:
    import transformers

    with tempfile.TemporaryDirectory() as scratch:
        vocabularies = [path for name, path in checkpoint.source.extra_files.items() if filenames.is_vocabulary(name)]
        for name, content in extras.embedded_files(checkpoint).items():
            (path := Path(scratch, name)).parent.mkdir(exist_ok=True)
            path.write_bytes(content)
            vocabularies += [path] * filenames.is_vocabulary(name)
        if not vocabularies:  # transformers would make up an empty one
            return None
        try:
            return transformers.AutoTokenizer.from_pretrained(vocabularies[0].parent, trust_remote_code=False)
        except Exception as error:  # the tokenizers package raises Exception itself
            reason = first_line(error)
            raise CheckpointError(
                f"the tokenizer of {checkpoint.path} does not load ({reason})", "replace its files"
            ) from error


def context_length(operation: str, model: Any) -> int | None:
    """Returns a causal language model's context length, or None if its config has none."""
    if not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
        raise InvalidTypeError(f"{operation}: the model is a {type(model).__name__}", "pass a causal language model")
    config = model.config.get_text_config()
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return length if length and length > 0 else None


def added_bos(tokenizer: Any) -> list[int]:
    """Returns the beginning-of-text token if the tokenizer puts one before a text, and otherwise nothing."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def check_tokens(operation: str, model: Any, tokens: torch.Tensor) -> None:
    if (largest := int(tokens.max())) >= (size := model.config.get_text_config().vocab_size):
        raise InvalidValueError(
            f"{operation}: the tokenizer gives token {largest}, but the model has {size}",
            "use the model's own tokenizer",
        )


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
    """
    transformers = require("transformers", "generate_text", extra="models")
    sampling = _sampling(temperature, top_p, top_k, seed)
    if max_tokens < 1:
        raise InvalidValueError(f"generate_text: max_tokens is {max_tokens}", "pass at least 1")
    context = context_length("generate_text", model)
    tokens = _encode(tokenizer, prompt, chat)
    room = context - tokens.shape[1] if context else max_tokens
    if not tokens.numel() or room < 1:
        remedy = f"pass fewer than the {context} that the model takes" if tokens.numel() else "pass some text"
        raise InvalidValueError(f"generate_text: the prompt has {tokens.shape[1]} tokens", remedy)
    check_tokens("generate_text", model, tokens)

    eos_tokens = _eos_tokens(model, tokenizer)
    settings = transformers.GenerationConfig(
        max_new_tokens=min(max_tokens, room),
        eos_token_id=eos_tokens or None,
        pad_token_id=eos_tokens[0] if eos_tokens else None,  # one sequence is never padded, but transformers warns
        **sampling,
    )
    streamer = _Streamer(tokenizer, on_text)
    tokens = tokens.to(model.device)
    with evaluating(model), torch.random.fork_rng([tokens.device] if tokens.is_cuda else [], enabled=seed is not None):
        if seed is not None:
            generator = (
                torch.cuda.default_generators[tokens.get_device()] if tokens.is_cuda else torch.default_generator
            )
            generator.manual_seed(seed)
        _with_generation_config(model, transformers.GenerationConfig()).generate(
            input_ids=tokens, attention_mask=torch.ones_like(tokens), generation_config=settings, streamer=streamer
        )
    return streamer.text


def _eos_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Chat models often name the token that ends a turn in only one of these places."""
    found: set[int] = set()
    for source in (tokenizer, model.generation_config, model.config, model.config.get_text_config()):
        if (tokens := getattr(source, "eos_token_id", None)) is not None:
            found.update(torch.as_tensor(tokens).reshape(-1).tolist())
    return sorted(token for token in found if token >= 0)


def _with_generation_config(module: Any, config: Any) -> Any:
    """Returns a shallow copy of the model that has `config` as its generation config, inside any wrappers too.

    transformers fills every setting that a call leaves unset from the model's own generation config. The copy shares
    the model's layers, and leaves that config in place for other threads.
    """
    if module is None or not any("generation_config" in vars(each) for each in module.modules()):
        return module
    clone = copy.copy(module)
    children = {name: _with_generation_config(child, config) for name, child in child_modules(module).items()}
    set_child_modules(clone, children)
    if "generation_config" in vars(clone):
        vars(clone)["generation_config"] = config
    return clone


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


class _Streamer:
    """Receives the prompt and then each new token from `model.generate`, and passes the new text on.

    It decodes the answer as a whole. transformers' `TextStreamer` starts afresh on every line, where a SentencePiece
    tokenizer drops the first space.
    """

    def __init__(self, tokenizer: Any, on_text: Callable[[str], object] | None) -> None:
        self.tokenizer, self.on_text = tokenizer, on_text
        self.tokens: list[int] | None = None
        self.text = ""

    def put(self, tokens: torch.Tensor) -> None:
        self.tokens = [] if self.tokens is None else self.tokens + tokens.reshape(-1).tolist()
        # A replacement character at the end may be the first bytes of a character that the next token completes.
        if self.on_text and not (text := self._decode()).endswith("\ufffd"):
            self._extend_to(text)

    def end(self) -> None:
        self._extend_to(self._decode())

    def _decode(self) -> str:
        # Cleaning up spaces would change text that has already been handed over.
        return str(self.tokenizer.decode(self.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _extend_to(self, text: str) -> None:
        piece = text[len(self.text) :]
        self.text += piece
        if self.on_text and piece:
            self.on_text(piece)


def _sampling(temperature: float, top_p: float, top_k: int, seed: int | None) -> dict[str, Any]:
    """Checks the sampling arguments, and returns them as settings of a `GenerationConfig`."""
    for name, value, is_valid, remedy in (
        ("temperature", temperature, temperature == 0 or 1e-5 <= temperature < math.inf, "0, or a number from 1e-5 up"),
        ("top_p", top_p, 0 < top_p <= 1, "a number above 0 and up to 1"),
        ("top_k", top_k, top_k >= 0, "a count, or 0 for all tokens"),
        ("seed", seed, seed is None or 0 <= seed < 2**64, "an unsigned int of up to 64 bits"),
    ):
        if not is_valid:
            raise InvalidValueError(f"generate_text: {name} is {value}", f"pass {remedy}")
    if temperature:
        return {"do_sample": True, "temperature": float(temperature), "top_p": top_p, "top_k": top_k}
    if top_p != 1 or top_k:
        raise InvalidValueError("generate_text: top_p and top_k have no effect at temperature 0", "pass a temperature")
    return {"do_sample": False}


def _encode(tokenizer: Any, prompt: str, chat: bool) -> torch.Tensor:
    if any("\ud800" <= char <= "\udfff" for char in prompt):  # Python stores undecodable bytes of argv as surrogates
        raise InvalidValueError("generate_text: the prompt is not valid Unicode", "pass UTF-8 text")
    if is_chat := chat and bool(tokenizer.chat_template):
        message = {"role": "user", "content": prompt}
        try:
            prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template can raise anything
            raise InvalidValueError(
                f"generate_text: the chat template failed ({error})", f"pass {option('chat', False)}"
            ) from error
    return torch.tensor([tokenizer.encode(prompt, add_special_tokens=not is_chat)], dtype=torch.long)
