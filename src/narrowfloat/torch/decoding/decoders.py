"""The ways of decoding, from the fastest to the most general. Each raises `Declined` for a model that it cannot run."""

from typing import Any

import torch

from narrowfloat.errors import UnavailableError, option
from narrowfloat.torch.decoding import eager
from narrowfloat.torch.decoding.declining import Declined
from narrowfloat.torch.decoding.fused import cpu
from narrowfloat.torch.decoding.fused.kv_cache import KvCache
from narrowfloat.torch.decoding.fused.llama_like import LlamaLike, take_apart
from narrowfloat.torch.decoding.fused.prompt import read_prompt
from narrowfloat.torch.decoding.graphs import capture, loop
from narrowfloat.torch.decoding.graphs.static_forward import StaticForward
from narrowfloat.torch.decoding.models import evaluating, without_cudnn_attention
from narrowfloat.torch.decoding.request import Request


def _fused(model: Any, request: Request) -> None:
    parts = take_apart(model)
    if torch.is_autocast_enabled(parts.device.type):
        raise Declined("autocast is on")
    if parts.device.type == "cpu":
        _decode_on_cpu(parts, request)
        return
    capture.check_device(parts.device)
    from narrowfloat.torch.decoding.fused.gpu import GpuStep  # it needs Triton

    with torch.cuda.device(parts.device):
        loop.decode(GpuStep(parts), request)


def _decode_on_cpu(model: LlamaLike, request: Request) -> None:
    cpu.check(model)
    sampler, length = request.sampler, len(request.prompt)
    cache = KvCache(model, request.capacity(length))
    step = cpu.CpuStep(model, cache, sampler.is_greedy)
    logits = step.logits_of(read_prompt(model, cache, request.prompt))
    for position in range(length, length + request.max_tokens):
        scores = sampler.scores(logits[None])[0].numpy()
        token = int(scores.argmax())
        request.accept(token, float(scores[token]))
        if request.is_done:
            return
        if position == cache.capacity:
            cache.grow(request.capacity(position))
            step = cpu.CpuStep(model, cache, sampler.is_greedy)
        logits = step(token, position)


def _graph(model: Any, request: Request) -> None:
    capture.check_device(model.device)
    loop.decode(StaticForward(model), request)


_DECODERS = {"fused": _fused, "graph": _graph, "eager": eager.decode}
NAMES = tuple(_DECODERS)


def decode(model: Any, request: Request, choice: str | None) -> str:
    """Runs the chosen decoder, or the first that can. Returns its name, and why those before it could not."""
    reasons = []
    # A graph's buffers outlive the call, and tensors from inference mode could not be written to afterwards.
    with evaluating(model), torch.inference_mode(False), torch.no_grad(), without_cudnn_attention():
        for name in (choice,) if choice else NAMES:
            try:
                _DECODERS[name](model, request)
            except Declined as reason:
                if choice or request.n_accepted:
                    raise UnavailableError(
                        f"generate_text: the {name} decoder cannot run this model, because {reason}",
                        f"pass {option('decoder', 'eager')}",
                    ) from reason
                reasons.append(f"not {name}: {reason}")
                request.sampler.restart()
            else:
                break
    return f"{name} ({'; '.join(reasons)})" if reasons else name
