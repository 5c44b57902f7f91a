"""Runs a prompt through a Llama-like model and fills the cache, in far fewer operations than the model's own code."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from narrowfloat.ops.gemm import linear
from narrowfloat.torch.decoding.fused.kv_cache import KvCache
from narrowfloat.torch.decoding.fused.llama_like import Attention, LlamaLike, Mixture, Mlp, Norm, Projection

PIECE_TOKENS = 4096  # a longer prompt is read in pieces, which bounds the memory of the activations

# Takes q, k and v [tokens, heads, head size], a layer's cache entries, the rotations and the first position. It applies
# the head norms and the rotary embedding, stores the keys and values, and returns the queries.
RotateAndStore = Callable[[Attention, Tensor, Tensor, Tensor, Tensor, Tensor, int], Tensor]


def rotate_and_store(
    attention: Attention, q: Tensor, k: Tensor, v: Tensor, entries: Tensor, rotations: Tensor, start: int
) -> Tensor:
    """A `RotateAndStore` made of torch's operations."""
    positions = slice(start, start + len(q))
    cosines, sines = rotations[positions, None].chunk(2, -1)

    def rotated(x: Tensor, norm: Norm | None) -> Tensor:
        first, second = (normalized(x, norm) if norm else x).chunk(2, -1)
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1).to(x.dtype)

    entries[0, :, positions] = rotated(k, attention.k_norm).transpose(0, 1)
    entries[1, :, positions] = v.transpose(0, 1)
    return rotated(q, attention.q_norm)


def read_prompt(model: LlamaLike, cache: KvCache, tokens: Tensor, store: RotateAndStore = rotate_and_store) -> Tensor:
    """Fills the cache from position 0, and returns the last token's hidden state [1, width], before the final norm."""
    for start in range(0, len(tokens), PIECE_TOKENS):
        x = model.embedding(tokens[start : start + PIECE_TOKENS])
        stop = start + len(x)
        for block, entries in zip(model.blocks, cache.entries, strict=True):
            attention, normed = block.attention, normalized(x, block.attention_norm)
            projections = attention.q, attention.k, attention.v
            q, k, v = (project(normed, each).view(len(x), -1, model.head_size) for each in projections)
            q = store(attention, q, k, v, entries, cache.rotations, start)
            if block is model.blocks[-1]:  # nothing reads the last block's output for the other tokens
                x, q = x[-1:], q[-1:]
            x += project(_attend(attention, q, entries, stop), attention.o)
            x += feed_forward(normalized(x, block.mlp_norm), block.mlp)
    return x


def project(x: Tensor, projection: Projection) -> Tensor:
    if isinstance(projection.weight, Tensor):
        return functional.linear(x, projection.weight, projection.bias)
    return linear(x, projection.weight, projection.bias, activations=projection.activations)


def normalized(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, norm.gain.shape, norm.gain, norm.epsilon)


def _attend(attention: Attention, q: Tensor, entries: Tensor, stop: int) -> Tensor:
    """Attends from the `len(q)` positions before `stop`, and returns [tokens, heads * head size]."""
    from torch.nn.attention.bias import causal_lower_right  # it imports Dynamo

    count, window = len(q), attention.window or stop
    first = max(stop - count + 1 - window, 0)
    keys, values = entries[:, None, :, first:stop]
    if stop - first > window:
        mask = torch.ones(count, stop - first, dtype=torch.bool, device=q.device)
        mask = mask.tril_(stop - first - count).triu_(stop - first - count - window + 1)
    else:
        mask = causal_lower_right(count, stop - first) if 1 < count < stop - first else None
    if mask is not None:  # with a mask and fewer key heads than query heads, torch would store every score
        keys, values = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (keys, values))
    mixed = functional.scaled_dot_product_attention(
        q.transpose(0, 1)[None],
        keys,
        values,
        mask,
        is_causal=mask is None and count > 1,
        scale=attention.scaling,
        enable_gqa=mask is None,
    )
    return mixed[0].transpose(0, 1).reshape(count, -1)


def feed_forward(x: Tensor, mlp: Mlp | Mixture) -> Tensor:
    if isinstance(mlp, Mixture):
        return mlp.module(x[None])[0]
    return project(functional.silu(project(x, mlp.gate), inplace=True).mul_(project(x, mlp.up)), mlp.down)
