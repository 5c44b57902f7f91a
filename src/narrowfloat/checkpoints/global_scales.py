"""Tensor-wide scales, which dialects store in three forms."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

ScaleConvention = Literal["multiplier", "divisor", "amax"]
_LARGEST = np.float32(6 * 448)  # NVFP4's largest element times its largest block scale


@dataclass(frozen=True, slots=True)
class GlobalScale:
    """float32 numbers as a checkpoint has them. Changing their convention rounds, so it is put off until it is needed.

    Attributes:
        convention: "multiplier" is ours. A "divisor" is its reciprocal, and an "amax" is 2688 times it.
    """

    values: NDArray[np.float32]
    convention: ScaleConvention = "multiplier"

    @np.errstate(all="ignore")
    def to(self, convention: ScaleConvention) -> NDArray[np.float32]:
        """The numbers in `convention`, rounded once; as they are if they have it already."""
        if convention == self.convention:
            return self.values
        return np.asarray(_as_form(self._multiplier(), convention), np.float32)

    @np.errstate(all="ignore")
    def error(self, convention: ScaleConvention) -> float:
        """The largest relative error of `to(convention)`."""
        if convention == self.convention:
            return 0.0
        exact, rounded = self._multiplier(), GlobalScale(self.to(convention), convention)._multiplier()
        errors = np.abs(rounded / exact - 1)
        return float(np.max(errors, initial=0, where=errors > 2**-50))  # less is float64's own, and NaN is not ours

    def _multiplier(self) -> NDArray[np.float64]:
        values = self.values.astype(np.float64)
        return (
            1 / values if self.convention == "divisor" else values / _LARGEST if self.convention == "amax" else values
        )


def storable(multiplier: NDArray[np.float32], convention: ScaleConvention) -> GlobalScale:
    """Rounds `multiplier` to `convention`. Quantize with the result's `to("multiplier")`, as a reader computes it."""
    return GlobalScale(GlobalScale(multiplier).to(convention), convention)


def _as_form(multiplier: NDArray[np.float64], convention: ScaleConvention) -> NDArray[np.float64]:
    return 1 / multiplier if convention == "divisor" else multiplier * _LARGEST if convention == "amax" else multiplier
