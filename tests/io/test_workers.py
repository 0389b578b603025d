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


def test_a_dead_process_names_its_job():
    with Workers(1) as workers, pytest.raises(ChainError, match="7: its worker process died"):
        list(workers.map(os._exit, [7], 1))
