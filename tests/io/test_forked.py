import os

import pytest

from chain.errors import ChainError
from chain.io.forked import ForkedPool


@pytest.mark.parametrize("workers", [1, 3])
def test_results_of_any_size_keep_their_order(workers):
    jobs = [bytes([number]) * size for number, size in enumerate([1 << 21, 0, 5, 1 << 21, 1])]
    with ForkedPool(lambda job, file: file.write(job * 2), workers) as pool:
        assert [file.read() for file in pool.map(jobs)] == [job * 2 for job in jobs]


def refuse(job, file):
    raise ChainError(f"bad {job.decode()}")


@pytest.mark.parametrize("function, cause", [(refuse, "bad a"), (lambda *_: os._exit(1), "died")])
def test_a_failure_in_a_worker_reaches_the_caller(function, cause):
    with pytest.raises(ChainError, match=cause), ForkedPool(function, 2) as pool:
        list(pool.map([b"a", b"b", b"c"]))


def test_no_process_outlives_the_pool():
    with ForkedPool(lambda _, file: file.write(b"%d" % os.getpid()), 2) as pool:
        results = pool.map([b""] * 9)
        pids = {int(next(results).read()) for _ in range(2)}
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_no_file_stays_open():
    with ForkedPool(lambda job, file: file.write(job), 2) as pool:
        counts = [len(os.listdir("/proc/self/fd")) for _ in pool.map([b"a"] * 50)]
    assert len(set(counts)) == 1
