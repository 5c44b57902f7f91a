"""Tensor-wide scales, which dialects store in three forms."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Form = Literal["multiplier", "divisor", "amax"]
_LARGEST = np.float32(6 * 448)  # NVFP4's largest element times its largest block scale


@dataclass(frozen=True, slots=True)
class Factor:
    """float32 numbers as a checkpoint has them. Changing their form rounds, so it is put off until it is needed.

    Attributes:
        form: "multiplier" is ours. A "divisor" is its reciprocal, and an "amax" is 2688 times it.
    """

    values: NDArray[np.float32]
    form: Form = "multiplier"

    @np.errstate(all="ignore")
    def to(self, form: Form) -> NDArray[np.float32]:
        """The numbers in `form`, rounded once; as they are if they have it already."""
        if form == self.form:
            return self.values
        return np.asarray(_as_form(self._multiplier(), form), np.float32)

    @np.errstate(all="ignore")
    def error(self, form: Form) -> float:
        """The largest relative error of `to(form)`."""
        if form == self.form:
            return 0.0
        exact, rounded = self._multiplier(), Factor(self.to(form), form)._multiplier()
        errors = np.abs(rounded / exact - 1)
        return float(np.max(errors, initial=0, where=errors > 2**-50))  # less is float64's own, and NaN is not ours

    def _multiplier(self) -> NDArray[np.float64]:
        values = self.values.astype(np.float64)
        return 1 / values if self.form == "divisor" else values / _LARGEST if self.form == "amax" else values


def storable(multiplier: NDArray[np.float32], form: Form) -> Factor:
    """A factor in `form` next to `multiplier`. Quantizing with its own `to("multiplier")` suits a reader exactly."""
    return Factor(Factor(multiplier).to(form), form)


def _as_form(multiplier: NDArray[np.float64], form: Form) -> NDArray[np.float64]:
    return 1 / multiplier if form == "divisor" else multiplier * _LARGEST if form == "amax" else multiplier
