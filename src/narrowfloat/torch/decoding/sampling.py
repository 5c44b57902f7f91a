"""Chooses the next token, in operations that a CUDA graph can hold."""

import math

import torch
from torch import Tensor

from narrowfloat.errors import InvalidValueError


class Sampler:
    """`generate_text`'s sampling settings, and its own random generator."""

    def __init__(self, temperature: float, top_p: float, top_k: int, seed: int | None) -> None:
        from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

        _check(temperature, top_p, top_k, seed)
        self.is_greedy, self._seed = not temperature, seed
        self._warpers = [TemperatureLogitsWarper(float(temperature))] if temperature else []
        self._warpers += [TopKLogitsWarper(top_k)] if top_k else []
        self._warpers += [TopPLogitsWarper(top_p)] if top_p < 1 else []
        self.generator: torch.Generator | None = None  # it is made on the device of the first logits
        if temperature and seed is None:
            self._seed = int(torch.randint(2**62, (), device="cpu"))  # so that `torch.manual_seed` has its effect

    def restart(self) -> None:
        self.generator = None

    def scores(self, logits: Tensor) -> Tensor:
        """Takes logits [1, vocabulary], and returns float32 scores of which the greatest is the chosen token's."""
        logits = logits.float()
        if self.is_greedy:
            return logits
        if self.generator is None:
            self.generator = torch.Generator(logits.device).manual_seed(self._seed)
        for warper in self._warpers:
            logits = warper(None, logits)
        # `torch.multinomial` draws in the same way, but a NaN would make it fail an assertion on the device.
        return logits.softmax(-1) / torch.empty_like(logits).exponential_(generator=self.generator)


def _check(temperature: float, top_p: float, top_k: int, seed: int | None) -> None:
    for name, value, is_valid, remedy in (
        ("temperature", temperature, temperature == 0 or 1e-5 <= temperature < math.inf, "0, or a number from 1e-5 up"),
        ("top_p", top_p, 0 < top_p <= 1, "a number above 0 and up to 1"),
        ("top_k", top_k, top_k >= 0, "a count, or 0 for all tokens"),
        ("seed", seed, seed is None or 0 <= seed < 2**64, "an unsigned int of up to 64 bits"),
    ):
        if not is_valid:
            raise InvalidValueError(f"generate_text: {name} is {value}", f"pass {remedy}")
    if not temperature and (top_p != 1 or top_k):
        raise InvalidValueError("generate_text: top_p and top_k have no effect at temperature 0", "pass a temperature")
