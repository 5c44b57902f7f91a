"""Sizes the calibration to the device's memory.

Sizes follow from the memory that the device has, not from what happens to be free, so a run can be repeated exactly.
"""

import math
import resource
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

from narrowfloat.errors import UnavailableError, option
from narrowfloat.torch.calibration.blocks import Blocks
from narrowfloat.torch.calibration.language_models.text import TextPlan
from narrowfloat.torch.calibration.layers import is_calibratable
from narrowfloat.torch.calibration.probe import Wiring
from narrowfloat.torch.nn.modules import is_conv1d

_USABLE = 0.8  # of the capacity; the rest is for fragmentation and for the libraries
_FEWEST_TOKENS = 8192  # that are chosen by default
_STREAMED_PIECE = 64  # Writing a token reads all the weights, so a model that does not fit writes short texts.
_FULL_BATCH = 256  # If the cache has no room for this many sequences, shorter ones are written.


class _Defaults(NamedTuple):
    tokens: int
    gradient_tokens: int
    held_out_tokens: int
    length: int
    batch_tokens: int
    gradient_batch_tokens: int
    writing_batch: int


_ON_CPU = _Defaults(49152, 12288, 4096, 128, 1024, 512, 128)
_ON_GPU = _Defaults(262144, 49152, 8192, 256, 4096, 1024, 1024)


class Sizes(NamedTuple):
    """How the work is cut up. Batches count sequences.

    Attributes:
        fits_whole: whether all the weights stay on the device while the model writes and while gradients are taken.
    """

    text: TextPlan
    batch: int
    gradient_sequences: int
    gradient_batch: int
    fits_whole: bool


class CacheSize(NamedTuple):
    """The bytes that a model caches while it writes: keys and values for each token, and recurrent states."""

    per_token: int
    per_sequence: int

    @classmethod
    def of(cls, output: Any, n_tokens: int) -> "CacheSize":
        """Measures the cache in the output for one sequence."""
        cache = getattr(output, "past_key_values", None) or getattr(output, "cache_params", None)
        per_token = per_sequence = 0
        for layer in getattr(cache, "layers", ()):
            for name, value in vars(layer).items():
                members = value.values() if isinstance(value, dict) else [value]
                n_bytes = sum(each.nbytes for each in members if isinstance(each, torch.Tensor))
                per_token += n_bytes // n_tokens if name in ("keys", "values") else 0
                per_sequence += 0 if name in ("keys", "values") else n_bytes
        return cls(per_token, per_sequence)


def plan_sizes(
    blocks: Blocks, wiring: Wiring, cache: CacheSize, device: torch.device, tokens: int | None, context: int | None
) -> Sizes:
    """Returns the sizes for `tokens`, or for as many as is sensible. Refuses what cannot fit."""
    defaults, model = _ON_CPU if device.type == "cpu" else _ON_GPU, blocks.model
    block_bytes = [_bytes(block.parameters()) for block in blocks.modules if block in wiring.order]
    in_blocks = {parameter for block in blocks.modules for parameter in block.parameters()}
    outside = _bytes(parameter for parameter in model.parameters() if parameter not in in_blocks)
    embedding, vocabulary = model.get_input_embeddings().weight, model.config.get_text_config().vocab_size
    item, hidden = embedding.element_size(), embedding.shape[1]
    widest = max((_input_width(module) for module in wiring.order if is_calibratable(module)), default=hidden)

    # A block has three variants of its weights, and factoring a Hessian takes three more matrices of its size. Each
    # stream holds a layer's input and about six copies of the hidden state. A held-out token has three streams.
    logits, per_stream = 12 * defaults.gradient_batch_tokens * vocabulary, item * (widest + 6 * hidden)
    fixed = outside + 3 * max(block_bytes, default=0) + max(16 * widest**2, logits)
    fixed += 3 * defaults.held_out_tokens * per_stream
    per_token, capacity = 2 * per_stream, _USABLE * _capacity(device)
    if tokens is None:
        # Beyond this, more tokens would multiply the memory that a model needs, for little gain.
        budget = min(capacity - fixed, max(1.75 * fixed, 8 << 30))
        tokens = max(min(defaults.tokens, int(budget / per_token)), _FEWEST_TOKENS)
    if (needed := fixed + tokens * per_token) > (available := min(_available(device) + outside, capacity / _USABLE)):
        fewer = int((_USABLE * available - fixed) / per_token) // 1024 * 1024
        raise too_little_memory(device, f"needs about {needed / 1e9:.1f} GB, and has {available / 1e9:.1f} GB", fewer)

    def writing_bytes(piece: int) -> int:
        return piece * cache.per_token + 2 * cache.per_sequence + 24 * int(vocabulary)

    length, whole = min(defaults.length, 1 << int(math.log2(context or defaults.length))), outside + sum(block_bytes)
    fits_whole = whole + logits + 16 * writing_bytes(length) < (capacity / 2 if device.type == "cpu" else capacity)
    if fits_whole:
        room = min(capacity - whole, max(whole / 4, 4 << 30))
        piece = length if room / writing_bytes(length) >= min(tokens // length, _FULL_BATCH) else min(length, 128)
        batch = min(int(room / writing_bytes(piece)), defaults.writing_batch)
    else:
        piece = min(length, _STREAMED_PIECE)
        batch = int((capacity - fixed) / writing_bytes(piece))

    def sequences(count: int) -> int:
        return max(count // length, 1)

    held_out = sequences(min(defaults.held_out_tokens, max(tokens, 1024)))
    text = TextPlan(max(sequences(tokens), 2), held_out, length, piece, max(batch, 1))
    gradient_tokens = min(defaults.gradient_tokens, max(tokens // 4, min(tokens, 4096)))
    gradient = sequences(gradient_tokens), sequences(defaults.gradient_batch_tokens)
    return Sizes(text, sequences(defaults.batch_tokens), *gradient, fits_whole)


def too_little_memory(device: torch.device, detail: str, fewer_tokens: int) -> UnavailableError:
    remedies = ["free some memory"]
    if fewer_tokens >= 1024:
        remedies.append(f"pass {option('calibration_tokens', fewer_tokens)}")
    remedies.append("use a machine with more" if device.type == "cpu" else f"pass {option('device', 'cpu')}")
    return UnavailableError(f"calibration on {device} has too little memory: it {detail}", ", or ".join(remedies))


def _bytes(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in parameters)


def _input_width(module: nn.Module) -> int:
    is_transposed = is_conv1d(module) or getattr(module, "is_transposed", False)
    matrices = (each for name, each in module.named_parameters(recurse=False) if not name.endswith("bias"))
    return int(max(matrix.shape[-2 if is_transposed else -1] for matrix in matrices))


def _capacity(device: torch.device) -> float:
    if device.type != "cpu":
        total = torch.cuda.get_device_properties(device).total_memory
        return float(total * torch.cuda.get_per_process_memory_fraction(device))
    limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    with suppress(OSError, ValueError):  # a container's limit, which is "max" if there is none
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return float(min(limit for limit in limits if limit > 0))


def _available(device: torch.device) -> float:
    if device.type == "cpu":
        return float(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return float(torch.cuda.mem_get_info(device)[0] + cached)
