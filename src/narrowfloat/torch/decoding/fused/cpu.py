"""The fused decoding step on the CPU: one call into C++ for each token."""

from collections.abc import Iterator

import torch
from torch import Tensor

from narrowfloat import backends
from narrowfloat.arrays import frameworks
from narrowfloat.arrays.dispatch import BackendAdapter
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends.cpu import decoding
from narrowfloat.ops.eager.operands import check_input, to_operand
from narrowfloat.torch.decoding.declining import Declined
from narrowfloat.torch.decoding.fused.kv_cache import KvCache
from narrowfloat.torch.decoding.fused.llama_like import Attention, Block, LlamaLike, Mixture, Mlp, Norm, Projection
from narrowfloat.torch.nn.packed_weight import PackedWeight


def check(model: LlamaLike) -> None:
    """Raises `Declined` unless `CpuStep` computes what the model does."""
    if model.device.type != "cpu":
        raise Declined(f"its weights are on {model.device}")
    if (backend := backends.choose(False)) != "cpu":
        raise Declined(f"the {backend} back end is selected")
    if model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Declined(f"its weights are {model.dtype}")
    if model.head_size > decoding.MAX_HEAD_SIZE:
        raise Declined(f"its head size is {model.head_size}")
    if getattr(model.embedding, "max_norm", None) is not None:
        raise Declined("its embedding has a max_norm")
    table = _embedding(model).weight
    if table.elements.transposed if isinstance(table, Quantized) else not table.is_contiguous():
        raise Declined("its embedding is not stored row by row")
    for projection in _projections(model):
        weight = projection.weight
        if isinstance(weight, Quantized) and (weight.transform is not None or weight.axis < -2):
            raise Declined("it has a weight with a transform, or with blocks across its experts")
        if projection.activations not in (None, "int8"):
            raise Declined(f"it has a layer whose activations are {projection.activations}")


class CpuStep:
    """Decodes one token at a time. It reads the model's weights and writes the cache where they are.

    The activations stay in float32 between layers. In a 16-bit model, the inputs of NVFP4 and MXFP4 weights are rounded
    to int16, with a scale for each 16 values. A float32 model's inputs are not rounded.
    """

    def __init__(self, model: LlamaLike, cache: KvCache, is_greedy: bool) -> None:
        self._step = decoding.Step(
            decoding.LlamaLike(
                _projection(_embedding(model)),
                tuple(_block(block, cache.capacity) for block in model.blocks),
                _norm(model.norm),
                _projection(model.head),
                model.n_heads,
                model.n_kv_heads,
                model.head_size,
                int16=model.dtype != torch.float32,
                cache=decoding.KvCache(*_values(cache.entries), _values(cache.rotations)[0], cache.capacity),
            ),
            is_greedy,
        )

    def logits_of(self, hidden: Tensor) -> Tensor:
        """Returns float32 logits [vocabulary] for the result of `read_prompt`."""
        return torch.from_numpy(self._step.head(frameworks.as_numpy(hidden.contiguous())))

    def __call__(self, token: int, position: int) -> Tensor:
        """Writes the cache at `position`, and returns float32 logits [vocabulary].

        If the step is greedy, only their argmax and their maximum are sure to be right.
        """
        return torch.from_numpy(self._step.decode(token, position))


def _embedding(model: LlamaLike) -> Projection:
    table = model.embedding.weight
    assert isinstance(table, PackedWeight | Tensor)
    return Projection(table.value if isinstance(table, PackedWeight) else table)


def _projections(model: LlamaLike) -> Iterator[Projection]:
    yield from (_embedding(model), model.head)
    for block in model.blocks:
        attention, mlp = block.attention, block.mlp
        yield from (attention.q, attention.k, attention.v, attention.o)
        if isinstance(mlp, Mixture):
            yield from filter(None, (mlp.router, *mlp.gate_up, mlp.down, mlp.shared_gate))
        if dense := mlp.shared if isinstance(mlp, Mixture) else mlp:
            yield from (dense.gate, dense.up, dense.down)


def _block(block: Block, capacity: int) -> decoding.DecoderBlock:
    mlp = _mixture(block.mlp) if isinstance(block.mlp, Mixture) else decoding.FeedForward(_mlp(block.mlp))
    attention = _attention(block.attention, capacity)
    return decoding.DecoderBlock(_norm(block.attention_norm), attention, _norm(block.mlp_norm), mlp)


def _attention(attention: Attention, capacity: int) -> decoding.Attention:
    q, k, v, o = map(_projection, (attention.q, attention.k, attention.v, attention.o))
    q_norm, k_norm = (_norm(norm) if norm else None for norm in (attention.q_norm, attention.k_norm))
    return decoding.Attention(q, k, v, o, q_norm, k_norm, attention.scaling, attention.window or capacity)


def _mlp(mlp: Mlp) -> decoding.Mlp:
    return decoding.Mlp(_projection(mlp.gate), _projection(mlp.up), _projection(mlp.down))


def _mixture(mixture: Mixture) -> decoding.FeedForward:
    gate, *up = map(_projection, mixture.gate_up)
    return decoding.FeedForward(
        _mlp(mixture.shared) if mixture.shared else None,
        decoding.Mlp(gate, up[0] if up else None, _projection(mixture.down)),
        _projection(mixture.shared_gate) if mixture.shared_gate else None,
        _projection(mixture.router),
        mixture.top_k,
        bool(mixture.normalizes),
    )


def _norm(norm: Norm) -> decoding.Norm:
    return decoding.Norm(_values(norm.gain), norm.epsilon)


def _projection(projection: Projection) -> decoding.Projection:
    weight, bias = projection.weight, projection.bias
    checked = check_input("generate_text", "a weight", weight.detach() if isinstance(weight, Tensor) else weight)
    operand = to_operand(checked, BackendAdapter(backends.load("cpu"), False, checked.buffer))
    return decoding.Projection.of(operand, None if bias is None else _values(bias), projection.activations == "int8")


def _values(tensor: Tensor) -> decoding.Values:
    """Returns a view that holds the memory even if the parameter is given other data."""
    return decoding.values(frameworks.as_numpy(tensor.detach()))
