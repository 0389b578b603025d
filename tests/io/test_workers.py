import math
import os

import pytest

from chain.errors import ChainError
from chain.io.workers import Workers


@pytest.mark.parametrize("count", [0, 2])
def test_results_and_errors_come_in_order(count):
    with Workers(count) as workers:
        assert list(workers.map(abs, range(-20, 0), 3)) == list(range(20, 0, -1))
        results = workers.map(math.sqrt, [4, -1], 3)
        assert next(results) == 2
        with pytest.raises(ValueError):
            next(results)


@pytest.mark.parametrize("count", [0, 2])
def test_batches_give_the_results_of_single_items(count):
    with Workers(count) as workers:
        for size in (0, 1, 16, 101):
            assert list(workers.map_in_batches(abs, range(-size, 0))) == list(range(size, 0, -1))


def test_a_dead_process_names_its_job():
    with Workers(1) as workers, pytest.raises(ChainError, match="7: its worker process died"):
        list(workers.map(os._exit, [7], 1))
