"""Compares the calibrated model and the nearest rounding with the original, on text that calibration has not seen."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from narrowfloat.checkpoints.pipeline.calibration.interface import Divergence
from narrowfloat.torch.calibration.sequential import Stream, Variant
from narrowfloat.torch.calibration.statistics import non_finite

_ROWS = 256  # of the logits, widened at a time


class HeldOutComparison:
    """Provides `streams` for the held-out batches, and sums up their results as they finish."""

    def __init__(self, logits: Callable[[Tensor], Tensor], batches: Iterable[Tensor]) -> None:
        self._logits, self._finished = logits, dict[int, dict[Variant, Tensor]]()
        self._sums = {variant: torch.zeros(2, dtype=torch.float64) for variant in (Variant.CALIBRATED, Variant.NEAREST)}
        self.tokens = 0
        self.streams = [
            Stream(partial(self._run, number, variant, tokens), variant)
            for number, tokens in enumerate(batches)
            for variant in Variant
        ]

    def divergence(self, variant: Variant) -> Divergence:
        kl, agreement = (self._sums[variant] / self.tokens).nan_to_num(torch.inf, torch.inf).tolist()
        return Divergence(max(kl, 0.0), agreement)

    def _run(self, number: int, variant: Variant, tokens: Tensor) -> None:
        self._finished.setdefault(number, {})[variant] = self._logits(tokens).flatten(0, -2)
        if len(self._finished[number]) < len(Variant):
            return
        logits = self._finished.pop(number)
        check_logits(logits[Variant.ORIGINAL])
        self.tokens += len(logits[Variant.ORIGINAL])
        for kind, sums in self._sums.items():
            for rows in zip(logits[Variant.ORIGINAL].split(_ROWS), logits[kind].split(_ROWS), strict=True):
                p, q = (each.float().log_softmax(-1) for each in rows)
                kl = (p.exp() * (p - q)).masked_fill_(p.isneginf(), 0).sum(-1).double().sum()
                sums += torch.stack([kl, (p.argmax(-1) == q.argmax(-1)).sum()]).cpu()


def check_logits(logits: Tensor) -> None:
    """Minus infinity is allowed, since some models mask tokens with it."""
    if not logits.amax(-1).isfinite().all():
        raise non_finite("the model's output")
