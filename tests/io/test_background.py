import threading
from functools import partial

import pytest

from chain.io.background import ordered_map, prefetch

RUNNERS = [partial(prefetch, depth=3), partial(ordered_map, abs, workers=2, depth=3)]


def test_results_keep_their_order_whichever_finishes_first():
    second_done = threading.Event()

    def work(number):
        assert second_done.wait(10) if number == 0 else second_done.set() is None
        return number

    assert list(ordered_map(work, range(9), workers=2, depth=3)) == list(range(9))


@pytest.mark.parametrize("runner", RUNNERS)
def test_work_runs_only_a_little_ahead_and_stops_with_its_consumer(runner):
    source, threads = iter(range(1000)), set(threading.enumerate())
    results = runner(source)
    assert [next(results), next(results)] == [0, 1]
    results.close()
    assert next(source) <= 2 + 3 and set(threading.enumerate()) <= threads


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_error_reaches_the_consumer(runner):
    with pytest.raises(ZeroDivisionError):
        list(runner(1 / number for number in (2, 1, 0)))
