from itertools import product

import numpy as np
import pytest

from narrowfloat.recipes.budget import Choice, allocate


def totals(groups, indexes):
    chosen = [group[index] for group, index in zip(groups, indexes, strict=True)]
    return sum(each.n_bytes for each in chosen), sum(each.loss for each in chosen)


@pytest.mark.parametrize("seed", range(20))
def test_the_allocation_is_the_best_of_all(seed):
    rng = np.random.default_rng(seed)
    groups = [[Choice(int(rng.integers(1, 30)), rng.random()) for _ in range(rng.integers(1, 5))] for _ in range(6)]
    every = [totals(groups, indexes) for indexes in product(*(range(len(group)) for group in groups))]
    for max_bytes in range(min(every)[0], max(every)[0] + 8, 7):
        n_bytes, loss = totals(groups, allocate(groups, max_bytes))
        assert n_bytes <= max_bytes
        assert loss == pytest.approx(min(loss for size, loss in every if size <= max_bytes))


def test_a_thinned_front_stays_within_the_budget_and_close_to_the_bound():
    sizes = np.random.default_rng(0).integers(10**9, 10**10, 60)
    groups = [[Choice(0, float(size)), Choice(int(size), 0.0)] for size in sizes]  # every subset is on the front
    max_bytes = int(sizes.sum()) // 3
    assert 0.999 * max_bytes < totals(groups, allocate(groups, max_bytes))[0] <= max_bytes
