"""Spends a budget of bytes on the layers that gain most from them. This is a multiple-choice knapsack problem."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MAX_STATES = 8192


class Choice(NamedTuple):
    """One way to quantize a group of layers: its size, and the loss that it causes."""

    n_bytes: int
    loss: float


def allocate(groups: Sequence[Sequence[Choice]], max_bytes: int) -> list[int]:
    """Returns the index of one choice in each group, for the least total loss within `max_bytes`.

    It extends the Pareto front of size and loss by one group at a time. That is exact unless the front outgrows
    `_MAX_STATES`, when evenly spaced points of it are kept. The smallest choices must fit.
    """
    spare = max_bytes - sum(min(choice.n_bytes for choice in group) for group in groups)
    sizes, losses, history = np.zeros(1, np.int64), np.zeros(1), []
    for group in groups:
        own_sizes = np.array([choice.n_bytes for choice in group])
        sizes = np.add.outer(sizes, own_sizes - own_sizes.min()).ravel()
        losses = np.add.outer(losses, [choice.loss for choice in group]).ravel()
        order = np.lexsort((losses, sizes))
        order = order[sizes[order] <= spare]
        front = order[np.append(True, losses[order][1:] < np.minimum.accumulate(losses[order])[:-1])]
        front = front[np.linspace(0, len(front) - 1, min(len(front), _MAX_STATES)).round().astype(int)]
        sizes, losses = sizes[front], losses[front]
        history.append(front)
    state, chosen = len(sizes) - 1, []
    for group, front in zip(reversed(groups), reversed(history), strict=True):
        state, index = divmod(int(front[state]), len(group))
        chosen.append(index)
    return chosen[::-1]
