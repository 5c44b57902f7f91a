"""GPTQ's loop over the columns of one panel. All arithmetic is float32, in the order in which it is written here."""

import numpy as np

from narrowfloat.backends.float_modes import in_default_modes
from narrowfloat.backends.interface import Buffer, GptqPanel, Rounding
from narrowfloat.backends.reference.elements import codes_of, values_of


@in_default_modes
@np.errstate(all="ignore")
def gptq_panel(panel: GptqPanel) -> tuple[Buffer, Buffer]:
    n_blocks, n_candidates, n_rows = panel.candidates.shape
    size = len(panel.weights) // n_blocks
    adjusted, rounded = panel.adjusted.copy(), np.empty_like(panel.weights)
    choices = np.empty((n_blocks, n_rows), np.int32)
    for block in range(n_blocks):
        columns = range(block * size, (block + 1) * size)
        costs = [
            _round_block(panel, columns, panel.candidates[block, each], adjusted.copy(), rounded)
            for each in range(n_candidates)
        ]
        choices[block] = np.argmin(costs, axis=0)
        _round_block(panel, columns, np.choose(choices[block], panel.candidates[block]), adjusted, rounded)
    return rounded, choices


def _round_block(panel: GptqPanel, columns: range, scale: Buffer, adjusted: Buffer, rounded: Buffer) -> Buffer:
    """Rounds `columns` one by one, feeds each one's error to all later columns, and returns the cost to each row."""
    cost, reciprocal = np.zeros_like(scale), 1 / scale
    for j in columns:
        rounded[j] = values_of(panel.element)[codes_of(adjusted[j] * reciprocal, panel.element, Rounding())] * scale
        miss = (adjusted[j] - rounded[j]) * panel.feedback[j, j]
        cost += miss * miss
        adjusted[j + 1 :] += np.outer(panel.feedback[j, j + 1 :], panel.weights[j] - rounded[j])
    return cost
