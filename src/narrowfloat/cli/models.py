"""Helpers for the commands that run a model. They import torch only when they are called."""

import os
import sys
from typing import Annotated, Any

import typer

from narrowfloat.errors import CheckpointError, require

Dtype = Annotated[
    str | None, typer.Option(help="What models compute in: bfloat16, float16 or float32. By default their own.")
]


def import_torch_api(command: str) -> Any:
    """Imports `narrowfloat.torch`. Silences transformers' warnings, and its progress bars outside a terminal."""
    require("torch", command, extra="models")
    logging = require("transformers", command, extra="models").logging
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    return require("narrowfloat.torch", command)


def tokenizer_of(source: str, dialect: str | None) -> Any:
    from narrowfloat.torch import load_tokenizer

    if (tokenizer := load_tokenizer(source, dialect=dialect)) is None:
        raise CheckpointError(f"{source} has no tokenizer", "copy the model's tokenizer files beside its weights")
    return tokenizer
