import logging
import math
import os
from functools import partial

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


@pytest.mark.parametrize("count", [0, 2])
def test_a_started_job_gives_its_result_or_its_error_beside_others(count):
    with Workers(count) as workers:
        root, failure = (workers.start(partial(math.sqrt, x)) for x in (4, -1))
        assert list(workers.map(abs, [-1, -2], 3)) == [1, 2]
        assert root() == 2
        with pytest.raises(ValueError):
            failure()


@pytest.mark.parametrize("level", [logging.INFO, logging.WARNING])
def test_what_a_job_logs_comes_to_the_caller(caplog, level):
    with Workers(1) as workers, caplog.at_level(level, "chain.job"):
        list(workers.map(partial(logging.getLogger("chain.job").info, "job %d"), [1, 2], 1))
    assert caplog.messages == ["job 1", "job 2"] * (level == logging.INFO)


def test_a_dead_process_names_its_job():
    with Workers(1) as workers, pytest.raises(ChainError, match="7: its worker process died"):
        list(workers.map(os._exit, [7], 1))
