import threading

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from cudamatrix import threads
from cudamatrix.blas import gemm


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    pool = threads._Pool(2)
    monkeypatch.setattr(threads, "num_threads", lambda: 3)
    monkeypatch.setattr(threads, "_pool", lambda: pool)


@pytest.mark.parametrize(
    "n, grain, expected",
    [(0, 1, []), (2, 1, [(0, 1), (1, 2)]), (10, 1, [(0, 3), (3, 6), (6, 10)]), (10, 6, [(0, 10)])],
)
def test_ranges_tile(n, grain, expected):
    ranges = []
    threads.parallel_for(n, lambda *part: ranges.append(part), grain=grain)
    assert sorted(ranges) == expected


def test_ranges_run_at_once_and_may_nest():
    all_here, inner = threading.Barrier(3, timeout=60), []

    def outer(start, stop):
        all_here.wait()
        threads.parallel_for(3, lambda *part: inner.append(part))

    threads.parallel_for(3, outer)
    assert sorted(inner) == sorted([(0, 1), (1, 2), (2, 3)] * 3)


def test_an_error_in_a_worker_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.parallel_for(3, lambda start, stop: 1 / (start - 2))
    ranges = []
    threads.parallel_for(3, lambda *part: ranges.append(part))
    assert len(ranges) == 3


def test_free_threads_take_the_items_that_a_slow_one_leaves():
    seen, others_are_done = [], threading.Event()

    def visit(item):
        if item == 0:
            assert others_are_done.wait(60)
        seen.append(item)
        if len(seen) == 19:
            others_are_done.set()

    threads.for_each(20, visit)
    assert sorted(seen) == [*range(20)]
    assert seen[-1] == 0


def test_no_item_is_begun_after_an_error(monkeypatch):
    def two_threads_in_turn(n, take):
        with pytest.raises(KeyError):
            take()
        take()

    seen = []
    monkeypatch.setattr(threads, "parallel_for", two_threads_in_turn)
    threads.for_each(9, lambda item: seen.append({0: "a", 2: "c"}[item]))
    assert seen == ["a"]


def test_blas_has_one_thread_only_while_we_use_it():
    blas = ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=2):
        before = [library["num_threads"] for library in blas.info()]
        with threads.one_blas_thread:
            gemm(*np.ones((3, 4, 4), np.float32))
            assert 1 in [library["num_threads"] for library in blas.info()]
        gemm(*np.ones((3, 4, 4), np.float32))
        assert [library["num_threads"] for library in blas.info()] == before
