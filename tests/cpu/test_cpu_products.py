"""Products on every target of this machine, against float64."""

import pytest
from cpu_product_cases import check_of, random_product

from narrowfloat.backends import cpu


@pytest.mark.parametrize("first", range(0, 1500, 500))
def test_random_products(first):
    for seed in range(first, first + 500):
        check = check_of(random_product(seed))
        for target in cpu.targets():
            with cpu.use_target(target):
                check()
