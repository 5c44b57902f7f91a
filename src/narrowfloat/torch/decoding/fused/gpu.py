"""The fused step on an NVIDIA GPU: five dependent launches for a dense block, and six for one with experts.

A projection that the step's GEMV kernel does not accept runs through `nf.linear`, with torch's operations around it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowfloat import backends
from narrowfloat.backends.gpu.decoding import gemv
from narrowfloat.backends.gpu.decoding.attention import HEAD_SIZES, AttentionKernels, HeadNorm
from narrowfloat.backends.gpu.decoding.gemv import Ending, Matrix, Routing
from narrowfloat.backends.gpu.gemm.dispatch import is_triton_forced
from narrowfloat.backends.gpu.runtime import nvrtc
from narrowfloat.backends.gpu.runtime.device import target_of
from narrowfloat.backends.interface import Parts
from narrowfloat.ops.geometry import make_desc, scales_are_per_matrix
from narrowfloat.ops.torch_tensors import tensors_of
from narrowfloat.torch.decoding.declining import Declined
from narrowfloat.torch.decoding.fused.kv_cache import KvCache
from narrowfloat.torch.decoding.fused.llama_like import Attention, Block, LlamaLike, Mixture, Mlp, Norm, Projection
from narrowfloat.torch.decoding.fused.prompt import feed_forward, normalized, project, read_prompt
from narrowfloat.torch_internals import current_cuda_stream

Launch = Callable[[int], object]  # takes the stream


class GpuStep:
    """A `loop.Step`. The model's device must be the current one."""

    def __init__(self, model: LlamaLike) -> None:
        self._model, self._target = model, target_of(model.norm.gain)
        if is_triton_forced() or backends.choose(on_gpu=True) != "gpu" or not nvrtc.is_available():
            raise Declined("NVRTC is missing, or the environment asks for other kernels")
        if self._target.capability < {torch.float16: 75, torch.bfloat16: 80}.get(model.dtype, float("inf")):
            raise Declined(f"the step does not compute in {model.dtype} on {self._target.name}")
        if model.head_size not in HEAD_SIZES:
            raise Declined(f"its heads have {model.head_size} values")
        self._attention = AttentionKernels(self._target, model.dtype, model.n_heads, model.n_kv_heads, model.head_size)
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._x = self._buffer("residual stream", model.width)
        self._logits = torch.empty(1, model.head.weight.shape[0], dtype=torch.float32, device=model.device)
        self._head = list(self._store(self._x, model.norm, [model.head], self._logits))
        self._launches: list[Launch] = []

    def read_prompt(self, tokens: Tensor, capacity: int) -> Tensor:
        self._cache = KvCache(self._model, capacity)
        self._x.copy_(read_prompt(self._model, self._cache, tokens, self._rotate_and_store))
        return self._run(self._head)

    def grow(self, capacity: int) -> None:
        self._cache.grow(capacity)
        self._launches = []

    def __call__(self, token: Tensor, position: Tensor) -> Tensor:
        if not self._launches:
            for block, entries in zip(self._model.blocks, self._cache.entries, strict=True):
                self._launches += self._block(block, entries, position)
            self._launches += self._head
        self._x.copy_(self._model.embedding(token))
        return self._run(self._launches)

    def _run(self, launches: list[Launch]) -> Tensor:
        stream = current_cuda_stream(self._target.index)
        for launch in launches:
            launch(stream)
        return self._logits

    def _rotate_and_store(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, entries: Tensor, rotations: Tensor, start: int
    ) -> Tensor:
        self._attention.rotate_and_store(q, k, v, *_head_norms(attention), entries, rotations, start=start)
        return q

    def _buffer(self, name: str, size: int, rows: int = 1) -> Tensor:
        """Returns memory that every block uses for the same purpose."""
        if (key := (name, rows, size)) not in self._buffers:
            self._buffers[key] = torch.empty(rows, size, dtype=self._model.dtype, device=self._model.device)
        return self._buffers[key]

    def _block(self, block: Block, entries: Tensor, position: Tensor) -> Iterator[Launch]:
        attention, x = block.attention, self._x
        projections = attention.q, attention.k, attention.v
        sizes = [each.weight.shape[0] for each in projections]
        qkv, attended = self._buffer("qkv", sum(sizes)), self._buffer("attended", sizes[0])
        yield from self._store(x, block.attention_norm, projections, qkv)
        operands = *qkv.split(sizes, -1), *_head_norms(attention), entries, self._cache.rotations
        window = min(attention.window or self._cache.capacity, self._cache.capacity)
        yield self._attention.bind_step(
            *operands, position=position, window=window, scaling=attention.scaling, out=attended
        )
        yield self._gemv(attended, None, [attention.o], x, Ending.ADD) or (
            lambda _: x.add_(project(attended, attention.o))
        )
        mlp, norm = block.mlp, block.mlp_norm
        launches = self._mixture(mlp, norm) if isinstance(mlp, Mixture) else self._mlp(mlp, norm)
        yield from (
            filter(None, launches) if all(launches) else [lambda _: x.add_(feed_forward(normalized(x, norm), mlp))]
        )

    def _store(self, x: Tensor, norm: Norm, projections: Sequence[Projection], out: Tensor) -> Iterator[Launch]:
        """Writes the projections of the normalized x side by side. Those of one format share a launch."""
        if launch := self._gemv(x, norm, projections, out, Ending.STORE):
            yield launch
        elif len(projections) == 1:
            yield lambda _: out.copy_(project(normalized(x, norm), projections[0]))
        else:
            for projection, part in zip(
                projections, out.split([each.weight.shape[0] for each in projections], -1), strict=True
            ):
                yield from self._store(x, norm, [projection], part)

    def _mlp(self, mlp: Mlp, norm: Norm, gate_logit: Tensor | None = None) -> list[Launch | None]:
        gated = self._buffer("gated", mlp.gate.weight.shape[0])
        return [
            self._gemv(self._x, norm, [mlp.gate, mlp.up], gated, Ending.GATE),
            self._gemv(gated, None, [mlp.down], self._x, Ending.ADD, gate_logit=gate_logit),
        ]

    def _mixture(self, mixture: Mixture, norm: Norm) -> list[Launch | None]:
        n_experts, _, size = mixture.down.weight.shape
        gates = [mixture.router, *filter(None, [mixture.shared_gate])]
        logits, gated = self._buffer("logits", n_experts + len(gates) - 1), self._buffer("experts", size, mixture.top_k)
        routing = Routing(logits, mixture.top_k, mixture.normalizes)
        launches = [
            self._gemv(self._x, norm, mixture.gate_up, gated, Ending.GATE, routing=routing),
            self._gemv(gated, None, [mixture.down], self._x, Ending.ADD, routing=routing),
        ]
        if mixture.shared:  # both kinds of expert read the residual stream before either adds to it
            shared_gate_up, shared_down = self._mlp(mixture.shared, norm, logits[:, n_experts:])
            launches = [shared_gate_up, *launches, shared_down]
        return [*self._store(self._x, norm, gates, logits), *launches]

    def _gemv(
        self,
        x: Tensor,
        norm: Norm | None,
        projections: Sequence[Projection],
        out: Tensor,
        ending: Ending,
        **options: Any,
    ) -> Launch | None:
        """Returns None if the kernel does not accept the projections."""
        matrices = list(filter(None, map(matrix_of, projections)))
        if len(matrices) < len(projections):
            return None
        if ending == Ending.GATE and len(matrices) == 1:
            matrices.append(matrices[0]._replace(first_row=out.shape[-1]))
        if norm:
            options |= {"gain": norm.gain, "epsilon": norm.epsilon}
        return gemv.bind(self._target, x, matrices, out, ending, **options)


def matrix_of(projection: Projection) -> Matrix | None:
    weight, bias = projection.weight, projection.bias
    if projection.activations is not None or (weight.ndim == 3 and bias is not None):
        return None
    if isinstance(weight, Tensor):
        return gemv.matrix_of(Parts(weight, None, None), None, bias)
    parts = Parts(*(*tensors_of(weight), None)[:3])
    per_matrix = scales_are_per_matrix(parts.scales.shape, weight.axis)
    return gemv.matrix_of(parts, make_desc(weight.scheme, weight.shape, weight.axis, per_matrix=per_matrix), bias)


def _head_norms(attention: Attention) -> list[HeadNorm]:
    return [(norm.gain, norm.epsilon) if norm else None for norm in (attention.q_norm, attention.k_norm)]
