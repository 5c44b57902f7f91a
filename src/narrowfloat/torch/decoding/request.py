"""What a decoder is asked to do."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from narrowfloat.errors import InvalidValueError, option
from narrowfloat.torch.decoding.sampling import Sampler

_SPARE_TOKENS = 1024


@dataclass
class Request:
    """A prompt [tokens] on the model's device, how to continue it, and where each new token goes."""

    prompt: Tensor
    max_tokens: int
    sampler: Sampler
    eos_tokens: tuple[int, ...]
    on_token: Callable[[int], None]
    n_accepted: int = 0
    is_done: bool = False

    def accept(self, token: int, score: float) -> None:
        """Hands over a chosen token. `score` is the greatest of the sampler's scores."""
        if math.isnan(score):
            raise InvalidValueError(
                f"generate_text: the model's logits are NaN at new token {self.n_accepted + 1}",
                f"if it overflows float16, load it with {option('dtype', 'bfloat16')}. Otherwise check its weights",
            )
        self.n_accepted += 1
        self.is_done = token in self.eos_tokens or self.n_accepted == self.max_tokens
        self.on_token(token)

    def capacity(self, length: int) -> int:
        """Returns how many tokens a cache should have room for once it holds `length`.

        The cache grows in stages, so that a large `max_tokens` costs nothing unless the answer is that long.
        """
        wanted = min(length + max(length // 2, _SPARE_TOKENS), len(self.prompt) + self.max_tokens)
        return wanted + -wanted % 16
