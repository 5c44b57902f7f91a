"""The decoding loop on a GPU. Each token feeds the next step on the device, and the host reads it a few steps later."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from narrowfloat.torch.decoding.graphs import capture
from narrowfloat.torch.decoding.request import Request

# The host hands a token over while this many later steps are queued, so that the device never waits for it. The first
# capture also comes before the first token then, and another decoder can still take over if it fails.
_STEPS_AHEAD = 2


class Step(Protocol):
    """A model with its cache. Logits are [1, vocabulary]."""

    def read_prompt(self, tokens: Tensor, capacity: int) -> Tensor:
        """Makes a cache with room for `capacity` tokens, and returns the logits after the prompt."""

    def grow(self, capacity: int) -> None: ...

    def __call__(self, token: Tensor, position: Tensor) -> Tensor:
        """Returns the logits after one more token. Both arguments are the same two tensors [1] in every call."""


def decode(step: Step, request: Request) -> None:
    device, length = request.prompt.device, len(request.prompt)
    with capture.recorder_on(device) as recorder:
        choice = torch.zeros(3, dtype=torch.long, device=device)
        token, is_eos, score = _fields(choice)
        position, capacity = torch.full((1,), length, device=device), request.capacity(length)
        eos_tokens = torch.tensor(request.eos_tokens, dtype=torch.long, device=device)
        logits = step.read_prompt(request.prompt, capacity)
        ends_text = (torch.arange(logits.shape[-1], device=device)[:, None] == eos_tokens).any(-1).long()

        def choose(logits: Tensor) -> None:
            torch.max(request.sampler.scores(logits), -1, out=(score, token))
            torch.index_select(ends_text, 0, token, out=is_eos)

        def advance() -> None:
            choose(step(token, position))
            position.add_(1)

        def hand_over(wait: Callable[[], Tensor]) -> bool:
            chosen, ends, best = _fields(wait())
            request.accept(int(chosen), float(best))
            return bool(ends)

        choose(logits)
        pending, replay = deque([capture.fetch_later(choice)]), None
        stop = length + request.max_tokens - 1
        for at in range(length, stop):
            if at == capacity:
                step.grow(capacity := request.capacity(at))
                replay = None
            (replay or advance)()  # the first step runs as it is, which also compiles and loads its kernels
            pending.append(capture.fetch_later(choice))
            if replay is None and at + 1 < stop:
                replay = recorder.capture(advance, request.sampler.generator)
            if len(pending) > _STEPS_AHEAD and hand_over(pending.popleft()):
                return
        while pending and not hand_over(pending.popleft()):
            pass


def _fields(choice: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views the three words that go to the host in one copy: the token, whether it ends the text, and its score."""
    return choice[:1], choice[1:2], choice[2:].view(torch.float32)[:1]
