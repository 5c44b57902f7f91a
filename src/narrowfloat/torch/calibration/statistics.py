"""What the calibration tokens say about a layer's input, and the weight that fits them best."""

import torch
from torch import Tensor

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.errors import InvalidValueError
from narrowfloat.torch.calibration.gptq import Factor, kernel_block, round_with_feedback

_SMALLEST_TILE = 384
_DAMPING = 0.003  # of the mean of the Hessian's diagonal
# The share of the least-squares correction that is made. All of it would drop whatever is weak in the calibration text
# but may be strong in other text. Rounded inputs hide more of such signals in noise, so they get half of this.
_SHARE = 0.6
_PRIOR_TOKENS = 64  # how many tokens the assumption that all inputs are equally active is worth


class InputStatistics:
    """Weighted sums over the inputs that a layer gets in the quantized model.

    Attributes:
        hessian: the sum of `x^T x`.
        drift: the sum of `x^T d`, where d is how far the quantized model has drifted from the original at that token.
    """

    def __init__(self, name: str, width: int, device: torch.device, is_rounded: bool = False) -> None:
        """`is_rounded` says whether the inputs are quantized themselves."""
        self.name, self._share = name, _SHARE / 2 if is_rounded else _SHARE
        self.hessian = torch.zeros((width, width), dtype=torch.float32, device=device)
        self.drift: Tensor | None = None
        self._weight_sums = torch.zeros(2, dtype=torch.float64, device=device)  # of the weights and of their squares
        self._factors: dict[int, Factor] = {}

    def add(self, x: Tensor, drift: Tensor | None = None, importance: Tensor | None = None) -> None:
        """Adds the tokens `x` [tokens, in]. The error at each counts by the square of its `importance` [tokens, 1]."""
        importance = x.new_ones((len(x), 1), dtype=torch.float32) if importance is None else importance
        x, weights = x * importance, importance.double().square()
        self._weight_sums += torch.stack([weights.sum(), weights.square().sum()])
        step = max(_SMALLEST_TILE, -(-x.shape[1] // 8))
        for start in range(0, x.shape[1], step):  # only the upper triangle, which halves the work
            self.hessian[: start + step, start : start + step].addmm_(
                x[:, : start + step].T, x[:, start : start + step]
            )
        if drift is not None:
            if self.drift is None:
                self.drift = x.new_zeros((x.shape[1], drift.shape[1]))
            self.drift.addmm_(x.T, drift * importance)

    def finish(self) -> None:
        """Completes the sums, and scales them so that the Hessian's diagonal has a mean of one."""
        total, squares = self._weight_sums.tolist()
        sums = [self.hessian.triu_()] if self.drift is None else [self.hessian.triu_(), self.drift]
        if not all(torch.stack(each.aminmax()).isfinite().all() for each in sums):
            raise non_finite(f"the input of {self.name}")
        mean = float(self.hessian.diagonal().double().mean())
        self.tokens = total * total / squares if mean > torch.finfo(torch.float32).tiny else 0.0
        if self.tokens:
            self.hessian += self.hessian.triu(1).T
            for each in sums:
                each /= mean

    def fit(self, weight: Tensor, cross: Tensor | None, nearest: Quantized, fisher: Tensor | None) -> Quantized:
        """Quantizes `weight` [out, in], after moving it towards the least-squares fit to the original's outputs.

        The fewer tokens there are for each input, the less the statistics are trusted: they are damped more, and less
        of the move is made.

        Args:
            cross: the sum of `x^T m` [in, out], where m is what the output lacks when `weight` is applied to x.
        """
        scarcity, block = len(self.hessian) / self.tokens, kernel_block(nearest.scheme)
        if block not in self._factors:
            activity = self.hessian.diagonal().lerp(self.hessian.new_ones(()), 1 / (1 + self.tokens / _PRIOR_TOKENS))
            self._factors[block] = Factor.of(self.hessian, _DAMPING + 2 * scarcity * activity, block)
        if cross is not None:
            weight = weight + self._share / (1 + 4 * scarcity) * self._factors[block].solve(cross).T
        return round_with_feedback(weight, self._factors[block], nearest, fisher)


class NonFiniteError(InvalidValueError):
    """The model computed NaN or infinity."""


def non_finite(what: str) -> NonFiniteError:
    return NonFiniteError(
        f"calibration: {what} holds NaN, infinity or values too large to square",
        "check the model's weights and the calibration inputs, and use bfloat16 for a model that overflows in float16",
    )
