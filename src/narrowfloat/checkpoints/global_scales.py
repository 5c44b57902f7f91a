"""Global (per-tensor) scales, which dialects store in one of three conventions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

ScaleConvention = Literal["multiplier", "divisor", "amax"]
_LARGEST = np.float32(6 * 448)  # NVFP4's largest element times its largest block scale


@dataclass(frozen=True, slots=True)
class GlobalScale:
    """A global scale as a checkpoint stores it. Changing its convention rounds, so that is done only when needed.

    Attributes:
        convention: A "multiplier" is `Quantized.tensor_scale`. A "divisor" is its reciprocal, and an "amax" is 2688
            times it.
    """

    values: NDArray[np.float32]
    convention: ScaleConvention = "multiplier"

    @np.errstate(all="ignore")
    def to(self, convention: ScaleConvention) -> NDArray[np.float32]:
        """Returns the values in `convention`, rounded at most once."""
        if convention == self.convention:
            return self.values
        return np.asarray(_from_multiplier(self._multiplier(), convention), np.float32)

    @np.errstate(all="ignore")
    def error(self, convention: ScaleConvention) -> float:
        """Returns the largest relative rounding error of `to(convention)`."""
        if convention == self.convention:
            return 0.0
        exact, rounded = self._multiplier(), GlobalScale(self.to(convention), convention)._multiplier()
        errors = np.abs(rounded / exact - 1)
        return float(np.max(errors, initial=0, where=errors > 2**-50))  # skips float64 noise, and NaNs

    def _multiplier(self) -> NDArray[np.float64]:
        values = self.values.astype(np.float64)
        return (
            1 / values if self.convention == "divisor" else values / _LARGEST if self.convention == "amax" else values
        )


def storable(multiplier: NDArray[np.float32], convention: ScaleConvention) -> GlobalScale:
    """Rounds `multiplier` to `convention`. Quantize with the result's `to("multiplier")`, as a reader computes it."""
    return GlobalScale(GlobalScale(multiplier).to(convention), convention)


def _from_multiplier(multiplier: NDArray[np.float64], convention: ScaleConvention) -> NDArray[np.float64]:
    return 1 / multiplier if convention == "divisor" else multiplier * _LARGEST if convention == "amax" else multiplier
