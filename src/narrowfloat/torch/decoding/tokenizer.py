"""`load_tokenizer`, and turning a prompt into tokens."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from narrowfloat.checkpoints.loading import Checkpoint, open_checkpoint
from narrowfloat.checkpoints.pipeline import extras
from narrowfloat.checkpoints.sources import filenames
from narrowfloat.errors import CheckpointError, InvalidValueError, first_line, option, require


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


def added_bos(tokenizer: Any) -> list[int]:
    """Returns the beginning-of-text token if the tokenizer puts one before a text, and otherwise nothing."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]


def encode_prompt(tokenizer: Any, prompt: str, chat: bool) -> torch.Tensor:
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
