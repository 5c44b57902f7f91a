"""Describes a Llama-like model to the fused decoding step in csrc/decoding/, and runs that step.

The tuples mirror csrc/decoding/llama_like.h, field for field. Their buffers are C-contiguous NumPy arrays.
"""

import sys
from typing import NamedTuple, TypeAlias

import numpy as np

from narrowfloat.backends.cpu import _native, descriptions, machine, native_operand
from narrowfloat.backends.interface import Buffer, Operand

MAX_HEAD_SIZE = _native.MAX_HEAD_SIZE

# Building the head's screen takes about as long as it saves in this many tokens, so a short reply goes without it.
TOKENS_BEFORE_SCREEN = 8
MIN_SCREENED_WEIGHTS = 1 << 22  # a smaller head costs little
# Narrower vectors cannot convert bytes as fast as memory delivers them.
SCREENED_TARGETS = ("avx2", "avx512", "avx512_bf16", "amx")

Values: TypeAlias = tuple[Buffer, _native.ValueType]


def values(buffer: Buffer) -> Values:
    return buffer, descriptions.value_type(buffer.dtype)


class Projection(NamedTuple):
    weight: "_native._Operand"
    bias: Values | None
    n_experts: int
    n: int
    k: int
    int8: bool

    @classmethod
    def of(cls, weight: Operand, bias: Values | None, int8: bool) -> "Projection":
        return cls(native_operand(weight), bias, *weight.shape, int8)


class Norm(NamedTuple):
    gain: Values
    epsilon: float


class Attention(NamedTuple):
    q: Projection
    k: Projection
    v: Projection
    o: Projection
    q_norm: Norm | None
    k_norm: Norm | None
    scaling: float
    window: int


class Mlp(NamedTuple):
    gate: Projection
    up: Projection | None
    down: Projection


class FeedForward(NamedTuple):
    shared: Mlp | None
    experts: Mlp | None = None
    shared_gate: Projection | None = None
    router: Projection | None = None
    top_k: int = 0
    normalizes: bool = False


class DecoderBlock(NamedTuple):
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: FeedForward


class KvCache(NamedTuple):
    entries: Buffer
    type: _native.ValueType
    rotations: Buffer
    capacity: int


class LlamaLike(NamedTuple):
    embedding: Projection
    blocks: tuple[DecoderBlock, ...]
    norm: Norm
    head: Projection
    n_heads: int
    n_kv_heads: int
    head_size: int
    int16: bool
    cache: KvCache


class Step:
    """Holds a model's buffers, and runs it on torch's threads unless NARROWFLOAT_THREADS is set.

    If `is_greedy`, a long run of `decode` builds a screen for the head (csrc/decoding/head_screen.h), which takes a
    byte for each weight. From then on, logits that cannot be the largest may be minus infinity.

    Raises:
        ValueError: if a buffer or a shape does not fit the others.
    """

    def __init__(self, model: LlamaLike, is_greedy: bool) -> None:
        self._bound, self._head = _native.BoundModel(model), model.head
        self._wants_screen, self._n_tokens = is_greedy and _gains_from_screen(model.head), 0
        self._screen: Buffer | None = None

    def decode(self, token: int, position: int) -> Buffer:
        """Stores the token's keys and values at `position`, and returns float32 logits."""
        cpu, head = machine.current(), self._head
        if self._wants_screen and self._screen is None and self._n_tokens >= TOKENS_BEFORE_SCREEN:
            screen = np.empty(head.n * (4 + head.k), np.uint8)
            self._bound.build_screen(cpu, screen, _team())
            self._screen = screen
        self._n_tokens += 1
        logits = np.empty(head.n, np.float32)
        self._bound.decode(cpu, token, position, self._screen, logits, _team())
        return logits

    def head(self, hidden: Buffer) -> Buffer:
        """Applies the final norm and the head, and returns float32 logits."""
        logits = np.empty(self._head.n, np.float32)
        self._bound.head(machine.current(), *values(hidden), logits, _team())
        return logits


def _gains_from_screen(head: Projection) -> bool:
    is_plain = head.weight[0] is None and head.bias is None
    return is_plain and head.n * head.k >= MIN_SCREENED_WEIGHTS and machine.current_target() in SCREENED_TARGETS


def _team() -> tuple[int, int]:
    return machine.torch_team(), sys.modules["torch"].get_num_threads()
