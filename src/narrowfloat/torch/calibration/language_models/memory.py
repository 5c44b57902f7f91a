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


class _Defaults(NamedTuple):
    tokens: int
    gradient_tokens: int
    held_out_tokens: int
    length: int
    batch_tokens: int
    gradient_batch_tokens: int
    writing_batch: int


_ON_CPU = _Defaults(49152, 12288, 4096, 128, 1024, 512, 128)
_ON_GPU = _Defaults(131072, 16384, 8192, 256, 4096, 2048, 1024)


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


def plan_sizes(blocks: Blocks, wiring: Wiring, device: torch.device, tokens: int | None, context: int | None) -> Sizes:
    """Returns the sizes for `tokens`, or for as many as is sensible. Refuses what cannot fit."""
    defaults, config = _ON_CPU if device.type == "cpu" else _ON_GPU, blocks.model.config.get_text_config()
    called = [block for block in blocks.modules if block in wiring.order]
    in_blocks = {parameter for block in blocks.modules for parameter in block.parameters()}
    outside = _bytes(parameter for parameter in blocks.model.parameters() if parameter not in in_blocks)
    item, hidden = next(blocks.model.parameters()).element_size(), blocks.model.get_input_embeddings().weight.shape[1]
    widths = [_input_width(module) for module in wiring.order if is_calibratable(module)]
    widest = max(widths, default=hidden)

    # A block has three variants of its weights. Factoring a Hessian takes three more matrices of its size, and the two
    # streams of each token hold a layer's input and about five copies of the hidden state.
    logits = 12 * defaults.gradient_batch_tokens * config.vocab_size
    fixed = outside + 3 * max((_bytes(block.parameters()) for block in called), default=0) + max(16 * widest**2, logits)
    per_token, capacity = 2 * item * (widest + 5 * hidden), _USABLE * _capacity(device)
    fitting = int((capacity - fixed) / per_token)
    if tokens is None:
        # Beyond this, more tokens would multiply the memory that a model needs, for little gain.
        tokens = max(min(defaults.tokens, fitting, max(2 * fixed, 8 << 30) // per_token), _FEWEST_TOKENS)
    if (needed := fixed + tokens * per_token) > (available := min(_available(device) + outside, capacity / _USABLE)):
        fewer = int((_USABLE * available - fixed) / per_token) // 1024 * 1024
        raise too_little_memory(device, f"needs about {needed / 1e9:.1f} GB, and has {available / 1e9:.1f} GB", fewer)

    length = min(defaults.length, 1 << int(math.log2(context or defaults.length)))
    whole = outside + sum(_bytes(block.parameters()) for block in called)
    fits_whole = whole + logits + _cache_bytes(config, item) * length * 16 < capacity * (
        0.5 if device.type == "cpu" else 1
    )
    piece = length if fits_whole else min(length, _STREAMED_PIECE)
    room = min(capacity - whole, max(whole / 4, 4 << 30)) if fits_whole else capacity - fixed
    batch = int(room / (_cache_bytes(config, item) * piece + 24 * config.vocab_size))
    batch = max(min(batch, defaults.writing_batch) if fits_whole else batch, 1)

    def sequences(count: int) -> int:
        return max(count // length, 1)

    text = TextPlan(
        max(sequences(tokens), 2), sequences(min(defaults.held_out_tokens, max(tokens, 1024))), length, piece, batch
    )
    gradient = sequences(min(defaults.gradient_tokens, tokens)), sequences(defaults.gradient_batch_tokens)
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


def _cache_bytes(config: Any, item: int) -> int:
    """Returns the size of one token's keys and values. Where the config does not tell, it errs on the large side."""
    heads, hidden = getattr(config, "num_attention_heads", 1), getattr(config, "hidden_size", 4096)
    sizes = getattr(config, "num_key_value_heads", None) or heads, getattr(config, "head_dim", None) or 0
    width = hidden
    if all(isinstance(each, int) for each in (heads, *sizes)):
        width = sizes[0] * max(sizes[1] or hidden // heads, getattr(config, "qk_head_dim", 0))
    return int(2 * getattr(config, "num_hidden_layers", 32) * width * item)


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
